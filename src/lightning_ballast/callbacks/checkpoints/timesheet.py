"""Adds up a run's time by activity, and thins its losses to a curve of bounded size."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from lightning_ballast.core import Host
from lightning_ballast.core.activity import SECTIONS
from lightning_ballast.core.attempts import FIRST_STEP

_MOST_POINTS = 512
_SHORTEST_SPAN = 0.01
_LARGEST_LOSS = 1e38


class Stretch(NamedTuple):
    """The time from one announcement to the next."""

    activity: str
    step: int
    began: float
    account: str
    """What its seconds count as."""
    running_step: int | None = None
    """The `logged_step`, from that step's first fetch to the end of its update."""


class Timesheet:
    """Hears every announcement of an activity. The thread that trains writes it, and any thread may read it."""

    def __init__(self, host: Host, now: Callable[[], float], seconds_so_far: float) -> None:
        self._host, self._now = host, now
        self.first_step: int | None = None
        self.seconds = {"start-up": seconds_so_far}
        self.stretch = Stretch("start-up", 0, now(), "start-up")
        self.on_moving: Callable[[], None] = lambda: None
        """It is called when the step has changed, or the loop has gone into or out of its steps."""
        self._interrupted: tuple[tuple[type[BaseException], int], Stretch, float] | None = None

    def switch(self, activity: str) -> None:
        ended, now, step = self.stretch, self._now(), self._host.step
        is_in_a_step = activity in SECTIONS
        account = activity
        if is_in_a_step:
            account = FIRST_STEP if step == self.first_step else "data" if activity == "data" else "steps"
        running = self._host.logged_step if is_in_a_step else None
        if activity == "other":  # The hooks before the update belong to the step, and those after it to none.
            running = None if ended.activity == "optimizer" else ended.running_step
        # In this order, a reader in between misses the stretch, and does not count it twice.
        self.stretch = Stretch(activity, step, now, account, running)
        self.seconds[ended.account] = self.seconds.get(ended.account, 0.0) + now - ended.began
        if (error := sys.exc_info()[1]) is None:
            self._interrupted = None
        elif self._interrupted is None or self._interrupted[0] != _mark_of(error):
            self._interrupted = _mark_of(error), ended, now - ended.began
        if (step, running, is_in_a_step) != (ended.step, ended.running_step, ended.activity in SECTIONS):
            self.on_moving()

    def cut_short_by(self, error: BaseException) -> tuple[Stretch, float]:
        """Returns the stretch in which the error was raised, and its seconds, which it takes out of the sums.

        On the error's way up, the loop has announced each activity that it came back to.
        """
        if self._interrupted is not None and self._interrupted[0] == _mark_of(error):
            _, stretch, seconds = self._interrupted
            self.seconds[stretch.account] -= seconds
            return stretch, seconds
        stretch, now = self.stretch, self._now()
        self.stretch = stretch._replace(began=now)
        return stretch, now - stretch.began


def _mark_of(error: BaseException) -> tuple[type[BaseException], int]:
    """To hold the error itself would keep the tensors of its frames alive, also after the user has caught it."""
    return type(error), id(error)


class LossCurve:
    """The mean loss in equal spans of time. Whenever there are too many, two spans become one."""

    def __init__(self) -> None:
        self._begin = 0.0
        self._spans: tuple[float, list[tuple[float, int]]] = _SHORTEST_SPAN, []
        """Their length, and the sum and the count in each. Another thread reads the two together."""

    def add(self, elapsed: float, loss: float) -> None:
        span, sums = self._spans
        if not abs(loss) < _LARGEST_LOSS:
            return
        if not sums:
            self._begin = elapsed
        while (index := int((elapsed - self._begin) / span)) >= _MOST_POINTS:
            pairs = zip(sums[::2], [*sums[1::2], (0.0, 0)], strict=False)
            span, sums = self._spans = 2 * span, [(one[0] + other[0], one[1] + other[1]) for one, other in pairs]
        sums += [(0.0, 0)] * (index + 1 - len(sums))
        sums[index] = sums[index][0] + loss, sums[index][1] + 1

    def fields(self) -> dict[str, object]:
        """Its part of an `Attempt`."""
        span, sums = self._spans
        losses = [float(f"{total / count:.4g}") if count else None for total, count in sums.copy()]
        return {"losses": losses, "losses_begin": self._begin, "losses_span": span}
