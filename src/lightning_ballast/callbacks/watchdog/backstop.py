"""Ends a rank whose main thread holds the GIL, and so starves the watchdog's own threads.

The clock's alarm needs no GIL, and neither does `faulthandler`, which writes all stacks before the signal ends the
rank. `faulthandler`'s own timer would run on while the job is suspended, so it serves only where there is no alarm.
"""

import faulthandler
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightning_ballast.core.clock import ALARM_SIGNAL, RunningClock

_STANDARD_ERROR = 2


class Backstop:
    def __init__(self, clock: RunningClock, folder: Path | None, rank: int) -> None:
        """The stacks go to a file in `folder`, where another rank can read them, or else to the standard error."""
        self._clock, self._folder, self._rank, self._file = clock, folder, rank, _STANDARD_ERROR
        self._lock = threading.Lock()
        self._cancel: Callable[[], object] = lambda: None
        if folder is not None:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if self.stack_of(rank):
                    self._path(rank).replace(folder / f"rank-{rank}-earlier.txt")
                self._file = os.open(self._path(rank), os.O_WRONLY | os.O_CREAT, 0o666)

    def set(self, seconds: Callable[[], float]) -> None:
        """Two threads set it, so the time is worked out under the lock."""
        with self._lock:
            self._clock.set_alarm(timeout := seconds())
            self._cancel()  # The handler is set anew each time, since any Trainer resets all handlers when it ends.
            if timeout == math.inf:
                self._cancel = lambda: None
            elif (number := ALARM_SIGNAL) is not None and self._clock.has_an_alarm:
                faulthandler.register(number, self._file, chain=True)
                self._cancel = lambda: faulthandler.unregister(number)
            else:
                faulthandler.dump_traceback_later(timeout, exit=True, file=self._file)
                self._cancel = faulthandler.cancel_dump_traceback_later

    def stack_of(self, rank: int) -> str:
        with suppress(OSError):
            return "" if self._folder is None else self._path(rank).read_text(errors="replace")
        return ""

    def remove_file(self) -> None:
        """The backstop stays set, for the disk may hang."""
        file, self._file = self._file, _STANDARD_ERROR
        if self._folder is not None and file != _STANDARD_ERROR:
            with suppress(OSError):
                os.close(file)
                self._path(self._rank).unlink()
                self._folder.rmdir()

    def close(self) -> None:
        self.set(lambda: math.inf)
        self.remove_file()

    def _path(self, rank: int) -> Path:
        assert self._folder is not None
        return self._folder / f"rank-{rank}.txt"
