"""Ballast's part in `trainer.save_checkpoint`. Lightning tells a callback neither where nor in what form it saves."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.checkpoint.state import generation_entries
from lightning_ballast.classes import is_exactly
from lightning_ballast.core import Feature
from lightning_ballast.errors import BallastError, StorageError
from lightning_ballast.files import writing
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.loading import has_stock_plugin, local_stand_in
from lightning_ballast.hosts.lightning.packages import trainer_of
from lightning_ballast.hosts.lightning.run_notes import add_notes
from lightning_ballast.hosts.lightning.secrets import redact_checkpoint
from lightning_ballast.hosts.lightning.setup import group_of, saves_folders
from lightning_ballast.locations import Url, hiding_secrets, is_folder, locate, remove_folder
from lightning_ballast.shardwise import shipping


def take_part_in_saves(trainer: Trainer) -> None:
    """The patch lasts, because a save after `fit` needs it as much. It serves saves of one file too.

    `on_save_checkpoint` cannot replace it. It is not told the path, a weights-only save does not call it, and it comes
    after `state_dict`, which must gather when a user calls it and cannot tell a user from the Trainer.
    """
    patches.subscribe_for_good(trainer, patches.SAVE, _save, trainer)


def saving_inside(module: nn.Module, block: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """While this is entered, the module's Trainer saves inside `block()`.

    No hook would do: Lightning reads the weights before it calls any, a weights-only save calls none, and
    DeepSpeed reads them after all hooks are over.
    """

    def save_inside(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with block():
            save(*args, **kwargs)

    trainer = trainer_of(module)
    return nullcontext() if trainer is None else patches.subscribed(trainer, {patches.SAVE: save_inside})


def _save(trainer: Trainer, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A subclass may have arguments of its own, or save several times. So the work begins where Lightning's does."""
    with ExitStack() as until_written:

        def dump(stock: Callable[..., dict[str, Any]], weights_only: bool | None = False) -> dict[str, Any]:
            until_written.close()
            until_written.enter_context(_making_a_checkpoint(trainer, bool(weights_only), until_written.close))
            return stock(weights_only)

        with patches.subscribed(trainer, {patches.DUMP: dump}):
            return save(*args, **kwargs)


@contextmanager
def _making_a_checkpoint(trainer: Trainer, weights_only: bool, when_written: Callable[[], None]) -> Iterator[None]:
    folder_save, additions = FolderSave(group_of(trainer)), dict[str, Any]()

    def write(stock: Callable[..., None], checkpoint: dict[str, Any], path: Any, *args: Any, **kwargs: Any) -> None:
        checkpoint.update(additions, **generation_entries(trainer.lightning_module))
        if not weights_only:  # The user's callback may override `on_save_checkpoint`, and forget `super()`.
            add_notes(trainer, checkpoint)
        redact_checkpoint(trainer, checkpoint)

        def engine_save(target: Any) -> None:
            stock(checkpoint, target, *args, **kwargs)

        if saves_folders(trainer):
            _write_folder(trainer, folder_save, engine_save, path)
        elif isinstance(url := locate(path), Url):
            _upload_file(trainer, engine_save, url)
        else:
            engine_save(path)
        when_written()

    with ExitStack() as blocks:
        features = [each for each in trainer.callbacks if isinstance(each, Feature)]  # type: ignore[attr-defined]
        # A checkpoint that neither resumes a run nor has an average of its own holds the model as it stands.
        if (trainer.optimizers and not weights_only) or any(each.is_saved_with_live_weights() for each in features):
            blocks.enter_context(shipping.showing_live_weights(trainer.lightning_module, folder_save.group))
        for feature in features if weights_only else ():
            additions |= blocks.enter_context(feature.saving_weights_only(trainer.lightning_module, features))
        if saves_folders(trainer):
            blocks.enter_context(folder_save.collecting())
        blocks.enter_context(patches.subscribed(trainer, {patches.WRITE: write}))
        yield


def _write_folder(trainer: Trainer, folder_save: FolderSave, engine_save: Callable[[Any], None], path: Any) -> None:
    root = locate(folder_save.group.gather_objects(str(path))[0])  # The engines take rank 0's path too.
    if isinstance(root, Path):
        folder_save.write_in_place(root, partial(engine_save, path))
        return
    with local_stand_in(trainer) as folder:
        engine_save(folder)
        folder_save.upload(root, folder)


def _upload_file(trainer: Trainer, engine_save: Callable[[Any], None], url: Url) -> None:
    """Lightning's own upload ignores a `PermissionError`, and any other leaves all ranks but the first waiting."""
    plugin = trainer.strategy.checkpoint_io

    def upload(save: Callable[..., None], checkpoint: dict[str, Any], _: Any, *args: Any, **kwargs: Any) -> None:
        try:
            if is_exactly(plugin, "TorchCheckpointIO"):
                with writing(url) as file:
                    save(checkpoint, file, *args, **kwargs)
            else:  # FSDP has made a `Path` of the URL by now.
                save(checkpoint, str(url), *args, **kwargs)
        except BallastError:
            raise
        except Exception as error:  # Each store has errors of its own.
            raise StorageError(f"Cannot save {url}: {error!r}. Check the store, and the room in TMPDIR.") from error

    with (
        group_of(trainer).failing_together(),
        hiding_secrets(url),
        patches.subscribed(trainer, {patches.UPLOAD: upload}),
    ):
        engine_save(str(url))


# MERGED: Lightning removes a checkpoint with fsspec's `rm`, which takes `gpus=[0,1]/a.ckpt` to mean
# MERGED: `gpus=1/a.ckpt`.


def removing_by_name(trainer: Trainer) -> AbstractContextManager[None]:
    def remove(stock: Callable[..., None], filepath: Any) -> None:
        if not (isinstance(url := locate(filepath), Url) and has_magic(url.text) and has_stock_plugin(trainer)):
            stock(filepath)
        elif trainer.is_global_zero and is_folder(url):
            remove_folder(url)
        elif trainer.is_global_zero:
            url.unlink()

    return patches.subscribed(trainer, {patches.REMOVE: remove})
