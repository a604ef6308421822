"""Puts an average inside a checkpoint that is a folder, so that it is moved and deleted with that."""

import inspect
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.checkpoint import shard_files
from lightning_ballast.frameworks import is_a
from lightning_ballast.patching import intercepted
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import saves_folders


def trainer_saving_a_folder() -> Trainer | None:
    """The Trainer whose `save_checkpoint` has called `state_dict`, if it will write a folder.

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
    """What to put in the state. A collective.

    The old files go before the engine writes, and the new ones come after: so they mark the whole save as finished.
    """
    group = average.group
    described = shard_files.describe(average, folder, group.gather_objects(uuid.uuid4().hex)[0])
    once = ExitStack()

    def save(
        engine_save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        once.close()
        if not _mentions(checkpoint.get("callbacks"), described):  # that save failed before it came here
            engine_save(checkpoint, filepath, *args, **kwargs)
            return
        root = Path(group.gather_objects(str(filepath))[0])
        if group.rank == 0:
            shutil.rmtree(root / folder, ignore_errors=True)
        group.wait_for_all()
        engine_save(checkpoint, filepath, *args, **kwargs)
        group.wait_for_all()
        with group.failing_together():
            shard_files.write(average, root, described)

    once.enter_context(intercepted(trainer.strategy, "save_checkpoint", save))
    return described


def _mentions(state: Any, wanted: object) -> bool:
    return state is wanted or (isinstance(state, dict) and any(_mentions(item, wanted) for item in state.values()))
