"""Ballast's part in `trainer.save_checkpoint`. Lightning tells a callback neither where nor in what form it saves."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.loops.lightning.adapters import group_of, saves_folders
from lightning_ballast.loops.lightning.packages import trainer_of
from lightning_ballast.patching import intercepted, patch_for_good
from lightning_ballast.strategy import Group


def take_part_in_folder_saves(trainer: Trainer) -> None:
    """The patch lasts, because a save after `fit` would otherwise gather each average on rank 0.

    `on_save_checkpoint` cannot replace it. It comes after `state_dict`, which must gather when a user calls it, and
    which cannot tell a user from the Trainer.
    """
    if saves_folders(trainer):
        patch_for_good(trainer._checkpoint_connector, "dump_checkpoint", _collect_for_a_folder, trainer)


def unused_path(group: Group, folder: str, stem: str) -> str:
    """A path for a checkpoint that replaces none. Call it on all ranks."""
    paths = (f"{folder.rstrip('/')}/{stem}{f'-v{version}' if version else ''}.ckpt" for version in count())
    own = next(path for path in paths if not get_filesystem(path).exists(path)) if group.rank == 0 else None
    return group.gather_objects(own)[0]


def saving_inside(module: nn.Module, block: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """While this is entered, the module's Trainer saves inside `block()`.

    No hook would do: Lightning reads the weights before it calls any, a weights-only save calls none, and
    DeepSpeed reads them after all hooks are over.
    """

    def save_inside(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with block():
            save(*args, **kwargs)

    trainer = trainer_of(module)
    return nullcontext() if trainer is None else intercepted(trainer, "save_checkpoint", save_inside)


def _collect_for_a_folder(trainer: Trainer, dump: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    folder_save, once = FolderSave(group_of(trainer)), ExitStack()
    with folder_save.collecting():
        dumped = dump(*args, **kwargs)

    def save(method: Callable[..., None], checkpoint: dict[str, Any], path: Any, *more: Any, **options: Any) -> None:
        once.close()
        engine_save = partial(method, checkpoint, path, *more, **options)
        if checkpoint is dumped:
            root = Path(folder_save.group.gather_objects(str(path))[0])  # The engines take rank 0's path too.
            folder_save.write_in_place(root, engine_save)
        else:  # The save that was dumped for has failed before it came here.
            engine_save()

    once.enter_context(intercepted(trainer.strategy, "save_checkpoint", save))
    return dumped
