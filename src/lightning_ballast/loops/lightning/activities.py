"""Tells what a Trainer is busy with, each time that it makes progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.sections import Sections


class Activities:
    """It calls `tell(activity, phase)`. Stretches of one activity take about as long as one another.

    The activities are "start-up", "step", "validation", "validation end", "epoch change" and "saving". The phase is
    finer: within a step it is the section.
    """

    def __init__(self, trainer: Trainer, tell: Callable[[str, str], None]) -> None:
        self._trainer: Any = trainer
        self._tell = tell
        self.section: str | None = None
        self._now = ("start-up", "start-up")
        self._has_started = False

    @contextmanager
    def reported(self, sections: Sections) -> Iterator[None]:
        subscribers: patches.Subscribers = {
            patches.BATCH: self._batch,
            patches.EVALUATION_BATCH: self._validation_batch,
            patches.EVALUATION_END: self._end_validation,
            patches.EPOCH_END: self._end_epoch,
            patches.TRAINING_END: self._end_training,
            patches.SAVE: self._save,
        }
        with sections.driving(self), patches.subscribed(self._trainer, subscribers):
            yield

    def switch(self, section: str | None) -> None:
        """As a `Clock`. An epoch's first fetch starts the loader's workers, so it counts as the change of epoch."""
        self.section = section
        if section is None:
            self._begin("validation", "validation data")
        elif self._now[0] != "epoch change" or section == "forward":
            self._begin("step", section)
        else:
            self._begin("epoch change", section if section == "data" else "epoch change")

    def _begin(self, activity: str, phase: str) -> None:
        self._now = (activity if self._has_started else "start-up", phase)
        self._tell(*self._now)

    def _batch(self, advance: Callable[..., None], *args: Any) -> None:
        advance(*args)
        self._has_started = True

    def _validation_batch(self, stock: Callable[..., None], *args: Any) -> None:
        self._begin("validation", "validation")
        stock(*args)
        self._begin("validation", "validation data")

    def _end_validation(self, stock: Callable[[], Any]) -> Any:
        self._begin("validation end", "validation end")
        return stock()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        self._begin("epoch change", "epoch change")
        stock()

    def _end_training(self, stock: Callable[[], None]) -> None:
        """What follows comes only once, so it gets the time of a start-up."""
        self._begin("start-up", "training end")
        stock()

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = self._now
        self._begin("saving", "saving")
        save(*args, **kwargs)
        self._begin(*before)
