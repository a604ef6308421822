"""A clock that stands still while the job is suspended."""

import math
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_ballast import log
from lightning_ballast.core import timekeeper
from lightning_ballast.core.timekeeper import ALARM, LONGEST_TICK, RUNNING, SLOTS, STOPPED
from lightning_ballast.signals import blocked

ALARM_SIGNAL: int | None = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGVTALRM", None)
"""Hardly any program uses it, and by default it ends a process. Windows has no such signal, and suspends no job."""


class RunningClock:
    """Counts the seconds in which this process was allowed to run.

    To a thread, a suspension looks just like another thread that holds the GIL. So a small process keeps the time.
    Where there is none, this is `time.monotonic`.
    """

    def __init__(self) -> None:
        self._keeper: subprocess.Popen[bytes] | None = None
        self._slots = memoryview(bytearray(8 * SLOTS)).cast("d")

    def now(self) -> float:
        slots = self._slots
        # The bounds hold right after a suspension too, when the keeper has yet to notice it or to write both numbers.
        earliest, estimate = slots[RUNNING], time.monotonic() - slots[STOPPED]
        if estimate > earliest + LONGEST_TICK and self.has_an_alarm:
            return earliest + LONGEST_TICK
        return max(estimate, earliest)

    @property
    def has_an_alarm(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    def set_alarm(self, seconds: float) -> None:
        """Has this process sent `ALARM_SIGNAL` after that much running time, and killed if it survives that."""
        self._slots[ALARM] = self.now() + seconds

    def _start_keeper(self, cleanup: ExitStack) -> None:
        with tempfile.TemporaryFile(prefix="ballast-clock-") as file:
            file.write(bytes(self._slots))
            file.flush()
            self._slots = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
            self._slots[RUNNING], self._slots[ALARM] = time.monotonic(), math.inf
            command = [sys.executable, "-I", "-S", timekeeper.__file__, str(os.getpid()), f"{ALARM_SIGNAL:d}"]
            # A signal to the whole job must not end the keeper, but Ctrl-Z must stop it.
            with blocked(set(signal.valid_signals()) - {signal.SIGTSTP}):
                self._keeper = keeper = subprocess.Popen(command, stdin=file, stdout=subprocess.DEVNULL)
        cleanup.callback(keeper.wait)
        cleanup.callback(keeper.kill)


@contextmanager
def running_clock() -> Iterator[RunningClock]:
    clock = RunningClock()
    with ExitStack() as cleanup:
        try:
            if ALARM_SIGNAL is not None:
                clock._start_keeper(cleanup)
        except OSError as error:
            log.warning(f"Cannot start the process that notices when the job is suspended: {error}. The run goes on.")
        yield clock
