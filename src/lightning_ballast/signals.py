"""Keeps a signal from cutting an edit of the weights in half."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_LONGEST_WAIT = 5.0
"""A signal that comes again after this many seconds goes through. Launchers send one twice within moments."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers, Ctrl-C among them, run when the block has ended.

    A mask would not do: the kernel then gives the signal to another thread, and Python still runs the handler here.
    """
    if threading.current_thread() is not threading.main_thread():  # Handlers run in the main thread alone.
        yield
        return
    handlers: dict[int, Any] = {number: found for number in _SIGNALS if callable(found := signal.getsignal(number))}
    arrivals: dict[int, float] = {}
    is_open = True

    def hold_back(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not is_open or now - arrivals.setdefault(number, now) > _LONGEST_WAIT:
            arrivals.pop(number, None)
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold_back)
        yield
    finally:
        is_open = False
        for number, handler in handlers.items():
            if (present := signal.signal(number, handler)) is not hold_back:  # The block has set one of its own.
                signal.signal(number, present)
        for number in list(arrivals):
            signal.raise_signal(number)
