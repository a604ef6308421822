"""Makes `limit_train_batches` and `val_check_interval` count steps, as if the loader gave whole global batches.

Lightning counts micro-batches, so another split would give an epoch other samples, and validate at other steps.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from lightning_ballast.errors import ConfigurationError


def limit_in_batches(limit: float, accumulation: int, length: int | None) -> float:
    """What Lightning must be given for `limit_train_batches`. A fraction of an unknown length stays as it is."""
    if isinstance(limit, int):
        return limit * accumulation
    if limit == 1 or not length:
        return limit
    return _steps_in(limit, math.ceil(length / accumulation)) * accumulation


def check_validation_interval(trainer: Any) -> None:
    """Refuses one that no epoch would reach, as Lightning does when it counts batches."""
    interval, batches = trainer.val_check_interval, trainer.num_training_batches
    is_within_epochs = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    if (
        is_within_epochs
        and isinstance(interval, int)
        and 0 < batches <= (interval - 1) * trainer.accumulate_grad_batches
    ):
        raise ConfigurationError(
            f"With GlobalBatch, `val_check_interval={interval}` counts steps, and an epoch has only "
            f"{_steps_in_an_epoch(trainer)}. Lower it, or pass `check_val_every_n_epoch=None` to count across epochs."
        )


def is_validation_due(trainer: Any, stock: Callable[[Any], bool], fetcher: Any) -> bool:
    """Answers for the interval, and leaves Lightning its other reasons for and against a validation."""
    interval, in_batches, loop = trainer.val_check_interval, trainer.val_check_batch, trainer.fit_loop.epoch_loop
    if in_batches in (None, math.inf) or (isinstance(interval, float) and interval == 1):
        return stock(fetcher)  # It goes by the clock, or by the epoch's end.
    every = interval if isinstance(interval, int) else _steps_in(interval, _steps_in_an_epoch(trainer))
    if trainer.check_val_every_n_epoch is None:
        steps = trainer.global_step
    else:
        steps = math.ceil(loop.batch_progress.current.ready / trainer.accumulate_grad_batches)
    ends_a_step = loop._accumulated_batches_reached() or loop._num_ready_batches_reached()
    trainer.val_check_batch = 1 if ends_a_step and steps % every == 0 else sys.maxsize
    try:
        return stock(fetcher)
    finally:
        trainer.val_check_batch = in_batches


def _steps_in_an_epoch(trainer: Any) -> int:
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def _steps_in(fraction: float, steps: int) -> int:
    return max(int(fraction * steps), 1)
