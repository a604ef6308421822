"""Keeps a run that `EarlyStopping` has ended from training on at a restart. Lightning saves the count, not the end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_ballast import log
from lightning_ballast.core.notes import RunNotes
from lightning_ballast.hosts.lightning import patches

_SETTINGS = ("patience", "min_delta", "check_finite", "stopping_threshold", "divergence_threshold")


@contextmanager
def staying_ended(trainer: Any, notes: RunNotes) -> Iterator[None]:
    """Notes which stopper ends the run, and ends a resumed run that has the same one. Enter it in the `setup` hook."""
    # A load replaces the patience with the saved one, so the settings are read before it.
    stoppers = [(each, each.patience, _described(each)) for each in patches.OWNERS["EarlyStopping"](trainer)]

    def check(settings: str, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        was_to_stop, trainer.should_stop = trainer.should_stop, False
        try:
            stock(*args, **kwargs)
            if trainer.should_stop:
                notes.ended_by = settings
        finally:
            trainer.should_stop = trainer.should_stop or was_to_stop

    def restore(stock: Callable[[], None]) -> None:
        ended_by = RunNotes.of(trainer._checkpoint_connector._loaded_checkpoint).ended_by
        stock()
        if ended_by in [settings for *_, settings in stoppers]:
            notes.ended_by, trainer.should_stop = ended_by, True
            log.info(f"{ended_by} has ended this run. To train on, change or remove that callback.")
        elif ended_by is not None:
            for stopper, patience, _ in stoppers:
                stopper.patience = patience

    with ExitStack() as blocks:
        for stopper, _, settings in stoppers:
            checking: patches.Subscribers = {patches.EARLY_STOP: partial(check, settings)}
            blocks.enter_context(patches.subscribed(trainer, checking, only=stopper))
        blocks.enter_context(patches.subscribed(trainer, {patches.RESTORE_TRAINING: restore} if stoppers else {}))
        yield


def _described(stopper: Any) -> str:
    values = {name: getattr(stopper, name) for name in _SETTINGS} | {"min_delta": abs(stopper.min_delta)}
    listed = ", ".join(f"{name}={float(value):g}" for name, value in values.items() if value is not None)
    return f"EarlyStopping({stopper.monitor!r}, mode={stopper.mode!r}, {listed})"
