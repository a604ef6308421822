"""Times the sections of each step, on the host's clock or with CUDA events."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """Time belongs to one section, or to none, from one `switch` to the next."""

    lag = 0
    """The steps that should pass before marks are read, so that reading never stalls the device."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.section: str | None = None
        self._marks: list[tuple[str | None, Any]] = []

    def switch(self, section: str | None) -> None:
        if section != self.section:
            self._marks.append((section, self._now()))
            self.section = section

    def cut(self) -> Callable[[], dict[str, float]]:
        """Ends a lap. The result gives its seconds by section."""
        now = self._now()
        marks, self._marks = [*self._marks, (None, now)], [(self.section, now)]

        def read() -> dict[str, float]:
            self._wait_for(now)
            seconds: dict[str, float] = defaultdict(float)
            for (section, start), (_, end) in pairwise(marks):
                if section is not None:
                    seconds[section] += self._between(start, end)
            return seconds

        return read

    def _now(self) -> Any:
        return self._clock()

    def _between(self, start: Any, end: Any) -> float:
        return end - start

    def _wait_for(self, mark: Any) -> None:
        pass


class CudaStopwatch(Stopwatch):
    """An event takes its time when the device gets to it, so a wait for data counts only as far as the device idles."""

    lag = 2

    def _now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end) / 1000

    def _wait_for(self, mark: torch.cuda.Event) -> None:
        mark.synchronize()
