"""When this rank last made progress, and how long it may take to make more."""

import math
import time
from collections import Counter
from collections.abc import Callable

_TOLERANCE = 5
"""An activity may take this many times as long as it ever has."""
_FLOORS = {"start-up": 6, "step": 1, "validation": 1}
"""In units of the user's floor. The other activities come seldom, and vary more, so they get two."""
_WARM_UP_BEATS = 25
"""These are about five steps."""


class Pulse:
    """The main thread writes it, and the watchdog's threads read it."""

    def __init__(
        self, timeout: float | None, floor: float, longest: dict[str, float], now: Callable[[], float] = time.monotonic
    ) -> None:
        """It keeps each activity's longest stretch in `longest`."""
        self._timeout, self._floor, self._longest, self._now = timeout, floor, longest, now
        self.activity = self.phase = "start-up"
        self.pauses = 0
        self._beat_at = self._compiled_at = self._now()
        self._beats: Counter[str] = Counter()
        self._finished: set[str] = set()
        """The activities that have run to their end in this process."""

    @property
    def shortest_limit(self) -> float:
        return self._timeout or self._floor

    @property
    def limit(self) -> float:
        if self.pauses:
            return math.inf
        activity = self.activity
        is_known = self._beats[activity] >= _WARM_UP_BEATS if activity == "step" else activity in self._finished
        return self._limit_of(activity) if is_known else max(self._limit_of(activity), self._limit_of("start-up"))

    @property
    def seconds(self) -> float:
        """The time since the last progress."""
        return self._now() - self._beat_at

    @property
    def seconds_left(self) -> float:
        """A compile puts the end off, but not beyond the limit of a start-up."""
        limit, beat_at = self.limit, self._beat_at
        end = min(max(beat_at, self._compiled_at) + limit, beat_at + max(limit, self._limit_of("start-up")))
        return end - self._now()

    def beat(self, activity: str, phase: str) -> None:
        # A longer wait was excused by a compile or by another rank, and says nothing about this activity.
        if self._longest.get(self.activity, 0) < (seconds := self.seconds) <= self.limit < math.inf:
            self._longest[self.activity] = seconds
        self._beats[self.activity] += 1
        self._beat_at = self._now()
        if activity != self.activity:
            self._finished.add(self.activity)
        self.activity, self.phase = activity, phase

    def start_anew(self) -> None:
        """The time so far counts neither against the limit nor towards the activity's longest stretch."""
        self._beat_at = self._now()

    def note_compiling(self) -> None:
        """A compile may come at any step, and may take as long as a start-up."""
        self._compiled_at = self._now()

    def _limit_of(self, activity: str) -> float:
        floor = self._floor * _FLOORS.get(activity, 2)
        return self._timeout or max(floor, _TOLERANCE * self._longest.get(activity, 0))
