"""Tells when there is only just time left for one more step and a save."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SAFETY_FACTOR = 2
_SECONDS_TO_EXIT = 2
_BYTES_A_PARAMETER = 16
"""A weight, two moments and an average."""
_BYTES_A_SECOND = 100e6
_LONGEST_GUESS = 300.0
"""Models that would take longer are saved by many ranks at once."""


class Deadline:
    def __init__(self, ends_before: Callable[[float], bool], now: Callable[[], float]) -> None:
        """`ends_before` takes a time as `time.time` gives it. `now` times the work, and leaves out suspensions."""
        self._ends_before, self._now = ends_before, now
        self._is_near = False
        self._last_asked: float | None = None
        self._longest_gap = self._longest_save = self._guessed_save = 0.0

    def guess_saving_time(self, parameters: int) -> None:
        """The guess holds until a save has been timed."""
        self._guessed_save = min(parameters * _BYTES_A_PARAMETER / _BYTES_A_SECOND, _LONGEST_GUESS)

    @contextmanager
    def timing_a_save(self) -> Iterator[None]:
        start = self._now()
        yield
        self._longest_save = max(self._longest_save, self._now() - start)

    def is_near(self) -> bool:
        """Ask at each chance to stop. The wait for the next chance is learned from the gaps between the questions."""
        now = self._now()
        if self._last_asked is not None:
            self._longest_gap = max(self._longest_gap, now - self._last_asked)
        self._last_asked = now
        needed = self._longest_gap + (self._longest_save or self._guessed_save)
        self._is_near = self._is_near or self._ends_before(time.time() + _SAFETY_FACTOR * needed + _SECONDS_TO_EXIT)
        return self._is_near
