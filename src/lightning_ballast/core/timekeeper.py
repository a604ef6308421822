"""The program behind `RunningClock`. It runs beside a rank, and imports nothing but a few standard modules.

Its standard input is a file of `SLOTS` numbers, which both processes map into their memory.
"""

import mmap
import os
import signal
import sys
import time

SLOTS = 3
RUNNING, STOPPED, ALARM = range(SLOTS)
"""The rank's running time at the last tick, how far that lags behind `time.monotonic`, and when to end the rank."""
LONGEST_TICK = 0.4
"""A tick that takes longer was cut by a suspension of the whole job, and counts as only this long."""
_TICK = 0.1
_SECONDS_TO_DIE = 5


def keep_time(pid: int, alarm_signal: int) -> None:
    slots = memoryview(mmap.mmap(sys.stdin.fileno(), 0)).cast("d")
    last = slots[RUNNING] + slots[STOPPED]
    while os.getppid() == pid:
        now = time.monotonic()
        if not _is_stopped(pid):
            slots[RUNNING] += min(now - last, LONGEST_TICK)
        slots[STOPPED], last = now - slots[RUNNING], now
        if slots[RUNNING] > slots[ALARM]:
            _end(pid, alarm_signal)
            return
        time.sleep(_TICK)


def _is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the rank alone. Only Linux shows that."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:  # noqa: PTH123 - pathlib would double this program's size.
            return status.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def _end(pid: int, alarm_signal: int) -> None:
    """Signals the rank, and then kills it. Its handler writes its stacks first, and may hang on the disk."""
    os.kill(pid, alarm_signal)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while os.getppid() == pid:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(_TICK)
    print(f"Ballast's Watchdog has ended process {pid}, in which no thread could run any more.", file=sys.stderr)


if __name__ == "__main__":
    keep_time(*map(int, sys.argv[1:]))
