"""What the loop is busy with. The step and its host announce it, and features subscribe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECTIONS = ("data", "forward", "backward", "optimizer", "other")
"""The activities that a training step consists of."""
ACTIVITIES = {
    "start-up": "the start-up",
    "loading": "the load of a checkpoint",
    "data": "its training loader",
    "forward": "the forward",
    "backward": "the backward",
    "optimizer": "the optimizer's step",
    "other": "the hooks around a step",
    "saving": "the save of a checkpoint",
    "epoch change": "the change from one epoch to the next",
    "training end": "the end of training",
    # A Trainer tells where its validation is.
    "validation data": "its validation loader, or the hooks at a validation's start",
    "validation": "a validation batch",
    "validation end": "the hooks at a validation's end",
    # A Loop knows only that the user's code runs, and whether that has called the model.
    "between steps": "the code between two steps",
    "evaluation": "an evaluation between two steps",
}
"""Each with the words that name it in a message."""


class Activity:
    """One run's current activity. Each announcement is also a sign of progress, so one may follow itself."""

    def __init__(self) -> None:
        self.current = "start-up"
        self.subscribers: list[Callable[[str], None]] = []
        """Each hears every announcement. Subscribe in `prepare`, since a host announces only if someone listens."""
        self._is_validating = False

    def enter(self, activity: str) -> None:
        if not (self._is_validating and activity in SECTIONS):  # A validation may run a backward too.
            self.current = activity
            for subscriber in self.subscribers:
                subscriber(activity)

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        """Announces an activity for the length of the block, and then the one that it has interrupted."""
        interrupted, was_validating = self.current, self._is_validating
        self.enter(activity)
        self._is_validating |= activity.startswith("validation")
        try:
            yield
        finally:
            self._is_validating = was_validating
            self.enter(interrupted)
