"""Lets a feature judge a validation's metrics before any callback stops the run on them, or saves it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Validations
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.loops.lightning import patches


class TrainerValidations(Validations):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer

    @override
    def followed_by(self, judge: Callable[[Mapping[str, Any]], None], way_out: str) -> AbstractContextManager[None]:
        trainer, is_due = self._trainer, False
        if not trainer.enable_validation:
            raise ConfigurationError(f"This run never validates. Give it a validation loader and step, or {way_out}")
        if trainer.world_size > 1 and getattr(trainer, "_val_check_time_interval", None) is not None:
            raise UnsupportedError(
                "With `val_check_interval` as a time, each rank validates by its own clock, so they cannot decide "
                f"together. Give the interval in batches, or {way_out}"
            )

        def validate(run: Callable[[], Any]) -> Any:
            nonlocal is_due
            is_due = not trainer.sanity_checking and self._is_scheduled()
            results = run()
            if is_due:  # A rank with no batches calls none of the hooks.
                judge({})
            return results

        def before_end_hooks(call_hooks: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            nonlocal is_due
            if is_due:
                is_due = False
                judge(trainer.callback_metrics)
            call_hooks(*args, **kwargs)

        return patches.subscribed(
            trainer, {patches.EVALUATION: validate, patches.EVALUATION_END_HOOKS: before_end_hooks}
        )

    @override
    def patience_of_early_stopping(self, monitor: str | None) -> list[int]:
        return [stopper.patience for stopper in self._stoppers() if stopper.monitor == monitor]

    @override
    def hold_early_stopping(self, monitor: str | None, checks_since_best: int) -> None:
        """Left alone it may run ahead: it judges each rank's own value, and checks once more at an early stop."""
        for stopper in self._stoppers():
            if stopper.monitor == monitor:
                stopper.wait_count = min(stopper.wait_count, checks_since_best - 1)

    @override
    def renew_patience(self) -> None:
        for stopper in self._stoppers():
            stopper.wait_count = -1
        for config in self._trainer.lr_scheduler_configs:
            if is_a(config.scheduler, "ReduceLROnPlateau"):
                config.scheduler.num_bad_epochs = -1

    def _is_scheduled(self) -> bool:
        """Lightning also validates when a run is told to stop. To count that would change what a resume thaws."""
        trainer, fit = self._trainer, self._trainer.fit_loop
        if not trainer.should_stop:
            return True
        trainer.should_stop = False
        try:
            return fit.epoch_loop._should_check_val_fx(fit._data_fetcher)
        finally:
            trainer.should_stop = True

    def _stoppers(self) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if is_a(callback, "EarlyStopping")]
