"""Ends a rank whose main thread holds the GIL, and so starves the watchdog's own threads.

`faulthandler` has a timer in C, which needs no GIL. When that runs out, it writes all stacks and exits with code 1.
"""

import faulthandler
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_STANDARD_ERROR = 2


class Backstop:
    def __init__(self, folder: Path | None, rank: int) -> None:
        """The stacks go to a file in `folder`, where another rank can read them, or else to the standard error."""
        self._folder, self._rank, self._file = folder, rank, _STANDARD_ERROR
        self._lock = threading.Lock()
        if folder is not None:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if self.stack_of(rank):
                    self._path(rank).replace(folder / f"rank-{rank}-earlier.txt")
                self._file = os.open(self._path(rank), os.O_WRONLY | os.O_CREAT, 0o666)

    def set(self, seconds: Callable[[], float]) -> None:
        """Two threads set it, so the time is worked out under the lock."""
        with self._lock:
            if (timeout := seconds()) < math.inf:
                faulthandler.dump_traceback_later(timeout, exit=True, file=self._file)
            else:
                faulthandler.cancel_dump_traceback_later()

    def stack_of(self, rank: int) -> str:
        with suppress(OSError):
            return "" if self._folder is None else self._path(rank).read_text(errors="replace")
        return ""

    def close(self) -> None:
        self.set(lambda: math.inf)
        if self._folder is not None and self._file != _STANDARD_ERROR:
            os.close(self._file)
            self._file = _STANDARD_ERROR
            with suppress(OSError):
                self._path(self._rank).unlink()
                self._folder.rmdir()

    def _path(self, rank: int) -> Path:
        assert self._folder is not None
        return self._folder / f"rank-{rank}.txt"
