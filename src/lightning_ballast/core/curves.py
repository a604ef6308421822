"""Keeps the loss and the gradient norm of the steps around each fault, for `ballast incidents --plot`."""

from collections import deque

from typing_extensions import override

from lightning_ballast.core.host import Host
from lightning_ballast.core.incidents import CURVES, append_line, keeping_records
from lightning_ballast.core.phases import Phases, Step

STEPS_AROUND = 30


class Curves(Phases):
    """The host has read these numbers for the verdict. A run with no fault writes nothing."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._points: deque[tuple[int, int, float | None, float]] = deque(maxlen=2 * STEPS_AROUND)
        self._wanted_until: int | None = None

    @override
    def after_update(self, step: Step) -> None:
        self._points.append((step.number, step.optimizer_index, step.readings.loss, step.readings.norm))
        if step.batch.faults:
            self._write()  # It cannot wait, since the job may not survive the fault.
            self._wanted_until = step.number + STEPS_AROUND
        elif self._wanted_until is not None and step.number >= self._wanted_until:
            self.close()

    def close(self) -> None:
        """It needs no other rank."""
        if self._wanted_until is not None:
            self._wanted_until = None
            self._write()

    def _write(self) -> None:
        host, points = self._host, list(self._points)
        self._points.clear()
        if points and host.group.rank == 0:
            with keeping_records(host, "The plots of incidents will lack some steps."):
                append_line(host.log_folder, CURVES, {"run_start": host.run_start, "points": points})
