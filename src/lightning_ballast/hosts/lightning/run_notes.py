"""Keeps a Trainer's `RunNotes`, and brings them into its checkpoints and out of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from lightning_ballast.classes import is_a
from lightning_ballast.core import Run
from lightning_ballast.core.notes import NOTES_KEY, RunNotes
from lightning_ballast.core.rates import base_rates, notice_new_rates
from lightning_ballast.core.saves import Saves
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.setup import engine_of
from lightning_ballast.locations import locate

_SAVES: WeakKeyDictionary[Trainer, Saves] = WeakKeyDictionary()
"""Those of each Trainer's last `fit`, since a checkpoint may be saved afterwards."""


def taking_notes(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Fills the run's notes as the optimizers are made and loaded. Enter it in the `setup` hook of `fit`."""
    notes, connector = run.notes, trainer._checkpoint_connector
    earlier = _SAVES[trainer].notes if trainer in _SAVES else None
    _SAVES[trainer] = run.saves
    if earlier is not None and trainer.global_step > 0:  # A second `fit` goes on with the first one's run.
        notes.loss_divisor = earlier.loss_divisor
        notes.lineage = earlier.lineage.again()
    elif earlier is not None:  # The first was the Tuner's.
        notes.configured_rates = earlier.configured_rates

    def note_rates(set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        set_up(*args, **kwargs)
        rates = base_rates(trainer.optimizers)
        notes.configured_rates = [*(each for each in notes.configured_rates if each != rates), rates]

    def read_notes(restore: Callable[[], None]) -> None:
        checkpoint = connector._loaded_checkpoint
        saved = RunNotes.of(checkpoint)
        restore()
        if checkpoint:
            run.saves.go_on_from(checkpoint, locate(trainer.ckpt_path))
            notes.loss_divisor = saved.loss_divisor
            notes.step_history = saved.step_history if engine_of(trainer) == "DeepSpeed" else None
            notice_new_rates(run, saved, moves_without_a_trace=_moves_rates(trainer), where="in `on_train_start`")

    return patches.subscribed(trainer, {patches.STRATEGY_SETUP: note_rates, patches.RESTORE_TRAINING: read_notes})


def saves_of(trainer: Trainer) -> Saves | None:
    return _SAVES.get(trainer)


def add_notes(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if (saves := saves_of(trainer)) is not None:
        entry = saves.notes.entry()[NOTES_KEY]
        if notes := checkpoint.setdefault(NOTES_KEY, entry):
            notes["lineage"] = entry["lineage"]  # It changes once the path is known.


def _moves_rates(trainer: Any) -> bool:
    """Whether something moves the rates that leaves no record of the one that was configured."""
    finds_a_rate = any(is_a(callback, "LearningRateFinder") for callback in trainer.callbacks)
    return finds_a_rate or any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
