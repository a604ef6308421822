"""Chooses how often to save, from what the last save has cost."""

import math
from collections import deque
from statistics import median

SHORTEST = 60.0
"""In seconds. It keeps a small job from writing all the time, and is also the wait for the first save."""
_BETWEEN_FAILURES = 4 * 3600.0
_LARGEST_SHARE = 0.008
"""Of the time that saves may cost. It leaves room below 1% for a save that takes longer than the last."""
_STEPS_KEPT = 101


def seconds_between_saves(cost: float, write: float) -> float:
    """The wait after a save that has cost training `cost` seconds, and has gone on for `write` in the background.

    Young's formula gives the least loss to saves and failures together. The other terms bound it.
    """
    return max(math.sqrt(2 * cost * _BETWEEN_FAILURES), cost / _LARGEST_SHARE, 2 * write, SHORTEST)


class Interval:
    """Tells from the clock when the next save is due. It is given the time, in seconds."""

    def __init__(self, now: float) -> None:
        self.seconds = SHORTEST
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
        self.seconds = seconds_between_saves(stall + min(max(slowdown, 0.0), write), write)
