"""Ends a run that hangs, and says which rank is stuck and where."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from typing_extensions import override

from lightning_ballast import arguments
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.watchdog.monitor import EXIT_CODE, Monitor
from lightning_ballast.callbacks.watchdog.timeouts import Heartbeat
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Run
from lightning_ballast.core.clock import running_clock


class Watchdog(SavedCallback):
    """When no rank makes progress in training, it writes a "hang" incident, and ends every rank with the exit code 76.

    The incident names the ranks that the others wait for, and has each rank's stack. Restarting is the launcher's job.
    The time for which the job is suspended does not count.

    Args:
        timeout: The seconds that any stretch of the run may take, such as a forward, a save or the start-up. With
            None, each kind of stretch may take five times as long as it ever has.
        floor: The shortest limit that is learned, in seconds. It holds for steps and validation batches. Saves and the
            ends of validations and epochs get twice as long. Whatever runs for the first time gets six times as long,
            and so does your own code between two steps of a `Loop`.
    """

    EXIT_CODE = EXIT_CODE
    checkpoint_key = "ballast.Watchdog"

    def __init__(self, timeout: float | None = None, *, floor: float = 300) -> None:
        self.timeout = None if timeout is None else arguments.number("timeout", timeout, above=0, at_most=1e7)
        self.floor = arguments.number("floor", floor, above=0, at_most=1e7)
        self._longest: dict[str, float] = {}

    def paused(self) -> AbstractContextManager[None]:
        """Inside this block there is no limit, also for the ranks that wait for this one. One rank may enter alone."""
        monitor = self._run and self._run.prepared.get(self)
        return monitor.paused() if monitor else nullcontext()

    @override
    def prepare(self, run: Run) -> Monitor | None:
        if not run.host.trains:
            return None
        clock = run.cleanup.enter_context(running_clock())
        monitor = Monitor(run.host, Heartbeat(self.timeout, self.floor, self._longest, clock.now), clock)
        run.cleanup.callback(lambda: monitor.close(run.error))
        run.host.activity.subscribers.append(monitor.beat)
        return monitor

    @override
    def start(self, run: Run) -> Monitor | None:
        return run.prepared[self]

    @override
    def _save(self) -> dict[str, Any]:
        return {"longest": dict(self._longest)}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, longest=dict)
        check_fields(state["longest"], self.state_key, **dict.fromkeys(state["longest"], float))
        self._longest.update({key: max(value, self._longest.get(key, 0)) for key, value in state["longest"].items()})
