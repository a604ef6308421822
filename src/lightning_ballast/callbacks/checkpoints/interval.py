"""Chooses how often to save, from what the last save has cost and how often the job has crashed."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from lightning_ballast.core.attempts import Attempt

SHORTEST = 60.0
"""In seconds. It keeps a small job from writing all the time, and is also the wait for the first save."""
_BETWEEN_FAILURES = 4 * 3600.0
_LARGEST_SHARE = 0.008
"""Of the time that saves may cost. It leaves room below 1% for a save that takes longer than the last."""
_SHORTEST_AFTER_CRASHES = 1.0
_SECONDS_OF_A_FALSE_START = 3.0
"""A crash after less training than this lies in the program, and says nothing of the machines."""
_STEPS_KEPT = 101


def seconds_between_saves(cost: float, write: float, between_crashes: float = math.inf) -> float:
    """The wait after a save that has cost training `cost` seconds, and has gone on for `write` in the background.

    Young's formula gives the least loss to saves and failures together. While the job's rate of failures is only
    assumed, the other terms bound it. Once the job has crashed, those bounds would cost more than they save.
    """
    assumed = max(math.sqrt(2 * cost * _BETWEEN_FAILURES), cost / _LARGEST_SHARE, 2 * write, SHORTEST)
    if between_crashes == math.inf:
        return assumed
    return min(assumed, max(math.sqrt(2 * cost * between_crashes), 2 * write, _SHORTEST_AFTER_CRASHES))


class Interval:
    """Tells from the clock when the next save is due. It is given the time, in seconds."""

    def __init__(self, now: float, earlier: Sequence[Attempt] = ()) -> None:
        crashed = (each for each in earlier if each.has_crashed and not each.is_refusal)
        self._crashes = sum(_seconds_of_training(each) > _SECONDS_OF_A_FALSE_START for each in crashed)
        self._training_began = now - sum(map(_seconds_of_training, earlier))
        # A job that has crashed saves soon, since only a save tells what the right wait is.
        self.seconds = seconds_between_saves(0.0, 0.0, self._between_crashes(now))
        self._saved_at = self._stepped_at = now
        self._usual_steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._slowed_steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._steps_in_the_write: int | None = None

    def is_over(self, now: float) -> bool:
        return now - self._saved_at >= self.seconds

    def note_step(self, now: float) -> None:
        took, self._stepped_at = now - self._stepped_at, now
        if self._steps_in_the_write is None:
            self._usual_steps.append(took)
        else:
            self._slowed_steps.append(took)
            self._steps_in_the_write += 1

    def begin_write(self, now: float) -> None:
        self._saved_at = self._stepped_at = now
        self._slowed_steps.clear()
        self._steps_in_the_write = 0

    def end_write(self, stall: float, write: float) -> None:
        """Chooses the next interval. A write also costs what it has slowed the steps beside it."""
        slowdown = 0.0
        if self._usual_steps and self._steps_in_the_write:  # The medians leave out a validation that fell in between.
            slowdown = (median(self._slowed_steps) - median(self._usual_steps)) * self._steps_in_the_write
        self._steps_in_the_write = None
        cost = stall + min(max(slowdown, 0.0), write)
        self.seconds = seconds_between_saves(cost, write, self._between_crashes(self._stepped_at))

    def _between_crashes(self, now: float) -> float:
        """The seconds of training for each crash. They grow while none comes, so an old one is soon forgotten."""
        return (now - self._training_began) / self._crashes if self._crashes else math.inf


def _seconds_of_training(attempt: Attempt) -> float:
    return sum(seconds for account, seconds in attempt.seconds.items() if account not in ("start-up", "loading"))
