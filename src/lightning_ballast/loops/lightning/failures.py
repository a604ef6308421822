"""Failures that the engines have with no callback attached, and that no hook comes early enough to refuse."""

import sys
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.classes import is_a
from lightning_ballast.strategy.versions import of_torch


def explain_failure(trainer: Trainer, exception: BaseException) -> None:
    """Adds the cause and the way out to an exception that names neither."""
    if explanation := of_torch.explain(exception):
        _add_note(exception, f"Ballast: {explanation}")
    strategy: Any = trainer.strategy
    loading_for_evaluation = trainer.ckpt_path is not None and trainer.state.fn != "fit"
    cannot_load = getattr(strategy.model, "checkpoint_engine", True) is None
    is_zero3 = is_a(strategy, "DeepSpeedStrategy") and strategy.zero_stage_3
    fails_to_load = (isinstance(exception, AttributeError) and cannot_load) or "size mismatch" in str(exception)
    if loading_for_evaluation and is_zero3 and fails_to_load:
        _add_note(
            exception,
            "Ballast: outside `fit`, DeepSpeed's ZeRO-3 cannot load a checkpoint folder by itself. Add "
            "`lb.ExactResume()` to the callbacks. Or make one file of its average with `ballast export`, and pass that "
            "with `DeepSpeedStrategy(load_full_weights=True)` or to any other strategy.",
        )


def _add_note(exception: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        exception.add_note(note)
    else:  # Python 3.10 has no notes, so the message takes it.
        exception.args = (f"{exception}\n{note}",)
