"""Finds the tensors that the user's `on_load_checkpoint` hooks change. A job with no such hook pays nothing."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_ballast import names
from lightning_ballast.core import Run
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.packages import is_users
from lightning_ballast.strategy.changes import Fingerprints


def noticing_edits(trainer: Any, run: Run) -> AbstractContextManager[None]:
    """Adds their names to `run.edited`, on all ranks alike."""
    connector = trainer._checkpoint_connector

    def in_the_checkpoint() -> dict[str, Any]:
        return _by_name(connector._loaded_checkpoint.get("state_dict", {}))

    def in_the_model() -> dict[str, Any]:
        adapter = run.host.make_adapter()
        return _by_name(adapter.working_values(adapter.tensors))

    def compare(look: Callable[[], dict[str, Any]], call_hooks: Callable[[], None]) -> None:
        before = Fingerprints(look, on_host=True)
        call_hooks()
        # A key that the hook adds is no edit: it may undo what `on_save_checkpoint` has renamed or left out.
        edited = set(before.changed())
        if edited and look is in_the_checkpoint:  # A hook may have loaded a tensor by itself, or only have cast it.
            edited.intersection_update(before.changed(in_the_model()))
        run.edited.update(*run.host.group.gather_objects(edited))

    def restore_model(stock: Callable[[], None]) -> None:
        if not connector._loaded_checkpoint:
            return stock()
        # The engines that shard have put the weights into the model by now, and have left none in the checkpoint.
        return compare(in_the_checkpoint if "state_dict" in connector._loaded_checkpoint else in_the_model, stock)

    def restore_callbacks(stock: Callable[[], None]) -> None:
        return compare(in_the_model, stock) if connector._loaded_checkpoint else stock()

    subscribers: patches.Subscribers = {}
    if is_users(trainer.lightning_module.on_load_checkpoint):
        subscribers[patches.RESTORE_MODEL] = restore_model
    if any(is_users(callback.on_load_checkpoint) for callback in trainer.callbacks):
        subscribers[patches.RESTORE_CALLBACKS] = restore_callbacks
    return patches.subscribed(trainer, subscribers)


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    return {names.clean(key): _widened(value) for key, value in values.items()}


def _widened(value: Any) -> Any:
    """A hook that only undoes a cast to 16 bits changes no value."""
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.detach().float() if is_half else value
