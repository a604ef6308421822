"""Messages go to loguru, from rank 0 alone. The sinks are the user's."""

from lightning.pytorch.utilities import rank_zero_only
from loguru import logger


def info(message: str) -> None:
    _emit("INFO", message)


def warning(message: str) -> None:
    _emit("WARNING", message)


def _emit(level: str, message: str) -> None:
    if getattr(rank_zero_only, "rank", 0) == 0:
        logger.opt(depth=2).log(level, message)
