"""Tells clocks which section of a step a Trainer is in, also at the moments for which Lightning has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

from lightning.pytorch import Trainer

from lightning_ballast.loops.lightning import patches

Section = Literal["data", "forward", "backward", "optimizer", "other"]


class Clock(Protocol):
    section: str | None

    def switch(self, section: str | None) -> None:
        """The time from now on belongs to `section`, or to none."""


class Sections:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._clocks: list[Clock] = []

    def enter(self, section: Section) -> None:
        for clock in self._clocks:
            if not self._trainer.evaluating:
                clock.switch(section)

    @contextmanager
    def driving(self, clock: Clock) -> Iterator[None]:
        """Data time starts at the fetch itself. The gap between two batches also holds logging and checkpoints."""
        interrupted = None

        def before_fetch(go_on: Callable[..., None], *args: Any) -> None:
            nonlocal interrupted
            interrupted = clock.section
            clock.switch("data")
            go_on(*args)

        def after_fetch(go_on: Callable[[], None]) -> None:
            go_on()
            if interrupted == "forward":  # `training_step` takes `dataloader_iter`. Otherwise the transfer counts too.
                clock.switch(interrupted)

        def paused(validate: Callable[[], Any]) -> Any:
            """It goes around the whole loop, so that the order of the callbacks does not matter."""
            section = clock.section
            clock.switch(None)
            result = validate()
            clock.switch(section)
            return result

        self._clocks.append(clock)
        subscribers: patches.Subscribers = {
            patches.EPOCH_START: before_fetch,  # The loader's workers start there.
            patches.BEFORE_FETCH: before_fetch,
            patches.AFTER_FETCH: after_fetch,
            patches.EVALUATION: paused,
        }
        with patches.subscribed(self._trainer, subscribers):
            yield
