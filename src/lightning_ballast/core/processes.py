"""What Linux tells of a process: when it began, and whether it is gone."""

import os
import time
from contextlib import suppress
from pathlib import Path

_IMPORTED_AT = time.monotonic()
_START_TIME = 19
"""Its place among the fields of `/proc/PID/stat` that follow the program's name."""


def seconds_since_the_launch() -> float:
    """The age of this process, or of a torchrun that has not restarted it. Outside Linux, it is that of the import."""
    pid = os.getppid() if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" else os.getpid()
    with suppress(OSError):
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_START_TIME])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)
    return time.monotonic() - _IMPORTED_AT


def pid_namespace() -> str:
    """A name that is the same wherever a pid means the same process. A host name is not: containers share those."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').readlink()}"
    return ""


def is_gone(pid: int, namespace: str) -> bool:
    """Whether that process has surely ended. Of one on another machine, nothing is known."""
    if pid > 0 and namespace and namespace == pid_namespace():
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        except (PermissionError, OverflowError):
            return False
    return False
