"""Which signals ask for a stop, and what becomes of the handlers that they had before."""

import inspect
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning_ballast import arguments, log
from lightning_ballast.core import Run
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.loops.lightning.safe_points import SafePoints
from lightning_ballast.signals import Handler, is_handled_only_in_c

_WARNINGS = ("SIGUSR1", "SIGUSR2")
"""Lightning's SLURM recipe warns with the first, and submitit and LSF with the second."""
_CANNOT_WAIT = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGCHLD")
"""These cannot be caught, mean a crash, or come in every healthy run."""


def checked_names(signals: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_name_of, arguments.as_list(signals))))


def default_names(safe_points: SafePoints) -> tuple[str, ...]:
    """The user may have told Lightning of yet another signal, and Windows has only SIGTERM."""
    requeue = [] if safe_points.requeue_signal is None else [safe_points.requeue_signal.name]
    return tuple(dict.fromkeys(["SIGTERM", *(name for name in _WARNINGS if hasattr(signal, name)), *requeue]))


def unclaimed(names: Iterable[str], safe_points: SafePoints) -> Iterator[str]:
    """Leaves out a signal that serves something else, such as `faulthandler.register`, unless Lightning takes it."""
    for name in names:
        if is_handled_only_in_c(signal.Signals[name]) and name not in safe_points.lightnings_signals:
            log.info(f"{name} has a handler in C, so Preemption leaves it alone. To stop on it, name it in `signals`.")
        else:
            yield name


class EarlierHandlers:
    """They wait for the checkpoint, since they may end the process. submitit's requeues the job and exits."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self.due: set[str] = set()
        """The signals whose handlers are to run. One that has reached only another rank may be among them."""

    @contextmanager
    def put_off(self, names: Iterable[str], safe_points: SafePoints, run: Run) -> Iterator[None]:
        """Inside the block these signals are requests. If `fit` ends well all the same, none of them is swallowed."""

        def note(number: int, _: Any) -> None:
            self.due.add(name := signal.Signals(number).name)
            safe_points.request(name)

        with ExitStack() as caught:
            for name in names:
                earlier = signal.getsignal(signal.Signals[name])
                if callable(earlier) and earlier is not signal.default_int_handler:
                    self._handlers[name] = earlier
                caught.enter_context(safe_points.catching(signal.Signals[name], note))
            yield
        if not run.failed:
            self.run()

    def run(self) -> None:
        for name, handler in self._handlers.items():
            if name in self.due:
                self.due.remove(name)
                handler(signal.Signals[name], inspect.currentframe())


def _name_of(value: Any) -> str:
    """It takes what `kill` and `scancel` take, such as "USR2" or 12."""
    name = ""
    with suppress(KeyError, ValueError):
        if isinstance(value, str) and not value.strip().isdecimal():
            name = signal.Signals[f"SIG{value.strip().upper().removeprefix('SIG')}"].name
        elif isinstance(value, int | str) and not isinstance(value, bool):
            name = signal.Signals(int(value)).name
    if not hasattr(signal, name):
        raise ConfigurationError(
            f"`signals` has {value!r}, which is no signal on this system. Give names, as in ['SIGTERM', 'SIGINT']."
        )
    if name in _CANNOT_WAIT:
        raise ConfigurationError(f"`signals` has {name}, which cannot be a request to save and stop. Remove it.")
    return name
