"""Keeps a signal from cutting an edit of the weights in half."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import compress
from types import FrameType
from typing import Any

_signal = import_module("_signal")
"""The functions of `signal` try to turn each handler into an enum, which takes ten times as long as their work."""
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_LONGEST_WAIT = 5.0
"""A signal that comes again after this many seconds goes through. Launchers send one twice within moments."""


class HeldSignals:
    """From now on until `release`, Python's signal handlers, Ctrl-C among them, are held back.

    A mask would not do: the kernel then gives the signal to another thread, and Python still runs the handler here.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrivals: dict[int, float] = {}
        self._is_holding, self._stand_in = True, self._hold_back
        if threading.get_ident() != threading.main_thread().ident:  # Handlers run in the main thread alone.
            return
        found = list(map(_signal.getsignal, _SIGNALS))
        self._handlers = dict(compress(zip(_SIGNALS, found, strict=True), map(callable, found)))
        try:
            for number in self._handlers:
                _signal.signal(number, self._stand_in)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            if (present := _signal.signal(number, handler)) is not self._stand_in:  # Someone has set another since.
                _signal.signal(number, present)
        for number in list(self._arrivals):
            signal.raise_signal(number)

    def _hold_back(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self._is_holding or now - self._arrivals.setdefault(number, now) > _LONGEST_WAIT:
            self._arrivals.pop(number, None)
            self._handlers[number](number, frame)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals take effect when the block has ended."""
    signals = HeldSignals()
    try:
        yield
    finally:
        signals.release()
