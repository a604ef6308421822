"""What Ballast adds to the save of a checkpoint that is a folder: an average's files, and a mark while it lasts."""

import inspect
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.checkpoint import shard_files
from lightning_ballast.frameworks import is_a
from lightning_ballast.patching import intercepted
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import group_of, saves_folders
from lightning_ballast.strategy.stored.marks import mark_finished, mark_unfinished


def trainer_saving_a_folder() -> Trainer | None:
    """The Trainer whose `save_checkpoint` is calling the callbacks, if it will write a folder.

    Lightning tells a callback nothing of the save, and an interceptor would have to outlive `fit` to see them all.
    If this finds nothing, the average is gathered into the state, which is always right.
    """
    frame, callers = inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("dump_checkpoint", "save_checkpoint"):
            callers.setdefault(frame.f_code.co_name, frame.f_locals.get("self"))
    if not is_a(callers.get("save_checkpoint"), "Trainer") or "dump_checkpoint" not in callers:
        return None
    return callers["save_checkpoint"] if saves_folders(callers["save_checkpoint"]) else None


def write_with_next_save(trainer: Trainer, average: Average, folder: str) -> dict[str, Any]:
    """What to put in the state. The files lie in the checkpoint, and are moved and deleted with it. A collective."""
    group = average.group
    described = shard_files.describe(average, folder, group.gather_objects(uuid.uuid4().hex)[0])

    def save(engine_save: Callable[[], None], checkpoint: dict[str, Any], root: Path) -> None:
        if not _mentions(checkpoint.get("callbacks"), described):  # that save failed before it came here
            engine_save()
            return
        if group.rank == 0:
            shutil.rmtree(root / folder, ignore_errors=True)
        engine_save()
        group.wait_for_all()
        with group.failing_together():
            shard_files.write(average, root, described)

    _around_next_save(trainer, save)
    return described


def mark_next_save(trainer: Trainer) -> None:
    """The engines overwrite a folder in place, and would load the mix of old and new files that a kill leaves."""
    group = group_of(trainer)

    def save(engine_save: Callable[[], None], checkpoint: dict[str, Any], root: Path) -> None:
        with group.failing_together():
            if group.rank == 0:
                mark_unfinished(root)
        engine_save()
        group.wait_for_all()
        if group.rank == 0:
            mark_finished(root)

    _around_next_save(trainer, save)


def _around_next_save(trainer: Trainer, around: Callable[[Callable[[], None], dict[str, Any], Path], None]) -> None:
    once = ExitStack()

    def save(method: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        once.close()
        root = Path(group_of(trainer).gather_objects(str(filepath))[0])  # as the engines do
        around(partial(method, checkpoint, filepath, *args, **kwargs), checkpoint, root)

    once.enter_context(intercepted(trainer.strategy, "save_checkpoint", save))


def _mentions(state: Any, wanted: object) -> bool:
    return state is wanted or (isinstance(state, dict) and any(_mentions(item, wanted) for item in state.values()))
