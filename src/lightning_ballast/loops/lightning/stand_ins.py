"""FSDP, `ModelParallelStrategy` and DeepSpeed take local paths alone, so a local folder stands in for a URL."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.files import scratch_folder
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import group_of

_NAME = "ballast-stand-in.ckpt"


@contextmanager
def local_stand_in(trainer: Trainer) -> Iterator[Path]:
    """Gives each rank a temporary path of its own, which does not exist yet. Enter it on all ranks."""

    def unless_a_stand_in(broadcast: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        """The strategies would hand rank 0's path to ranks on other nodes."""
        return value if isinstance(value, Path) and value.name == _NAME else broadcast(value, *args, **kwargs)

    with ExitStack() as blocks:
        with group_of(trainer).failing_together():
            folder = blocks.enter_context(scratch_folder())
        blocks.enter_context(patches.subscribed(trainer, {patches.BROADCAST: unless_a_stand_in}))
        yield folder / _NAME
