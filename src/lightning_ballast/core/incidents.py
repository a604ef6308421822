"""The records of what goes wrong in a run: its incidents, and the curves around them.

An incident's `count` is how many of its kind the callback has counted. For "unused_parameters" it is the number of
parameters, for "failed_save" the failures in a row, and for "crash_loop" the crashes.
"""

import json
import math
import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.core.host import Host
from lightning_ballast.core.phases import Fault, Phases, Step
from lightning_ballast.errors import BallastError, StorageError
from lightning_ballast.locations import Url, locate
from lightning_ballast.redaction import redacted

INCIDENTS, CURVES = "ballast_incidents", "ballast_curves"
"""Each names a file of JSON lines, less its suffix. In a bucket it names a folder with one file for each line."""
STEPS_AROUND = 30
"""The steps that the curves keep on each side of a fault."""


def report_incident(
    host: Host, kind: str, message: str, *, step: int, count: int, routine: bool = False, **details: Any
) -> None:
    """Sends an incident to loguru, to the user's loggers and to the incident file.

    Call it on all ranks. It never fails for want of a place to write to.
    """
    (log.info if routine else log.warning)(message)
    with keeping_records(host, "The loggers will lack such incidents."):
        host.log({f"incidents/{kind}": float(count)})
    if host.group.rank == 0:
        with keeping_records(host, "Incidents reach only the log until that works again."):
            write_incident(host.log_folder, kind, message, step=step, count=count, **details, run_start=host.run_start)
    host.group.wait_for_all()  # An error may follow, and a launcher ends rank 0 as soon as another rank has exited.


def report_fault(host: Host, kind: str, message: str, fault: Fault, **details: Any) -> None:
    report_incident(host, kind, message, **fault.fields(), **details)


def write_incident(folder: str, kind: str, message: str, *, step: int, count: int, **details: Any) -> None:
    """Appends an incident to the file. It needs no other rank."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"time": now, "step": step, "kind": kind, "count": count, "message": message, **details}
    _append_line(folder, INCIDENTS, record)


@contextmanager
def keeping_records(host: Host, consequence: str, tolerated: type[Exception] = Exception) -> Iterator[None]:
    """Lets the run go on if the block fails to keep a record, with one warning for each `consequence`.

    Any error is tolerated by default, since each store and each logger has errors of its own.
    """
    try:
        yield
    except tolerated as error:
        if consequence not in host.lost_records:
            host.lost_records.add(consequence)
            cause = str(error) if isinstance(error, BallastError) else f"Cannot keep a record: {error!r}."
            log.warning(f"{cause} The run goes on. {consequence}")


class Curves(Phases):
    """Keeps the loss and the gradient norm of the steps around each fault, for `ballast incidents --plot`.

    The host has read these numbers for the verdict. A run with no fault writes nothing.
    """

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
        """Writes the steps that have followed a fault. It needs no other rank."""
        if self._wanted_until is not None:
            self._wanted_until = None
            self._write()

    def _write(self) -> None:
        host, points = self._host, list(self._points)
        self._points.clear()
        if points and host.group.rank == 0:
            with keeping_records(host, "The plots of incidents will lack some steps."):
                _append_line(host.log_folder, CURVES, {"run_start": host.run_start, "points": points})


def _append_line(log_folder: str, name: str, record: dict[str, Any]) -> None:
    folder, data = locate(log_folder), f"{json.dumps(_fit_to_write(record), allow_nan=False)}\n".encode()
    path = folder / f"{name}.jsonl"
    try:
        if isinstance(path, Url):  # A bucket cannot append, and rewriting one file could lose another job's line.
            file = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:8]}.jsonl"
            (path := folder / name / file).write_bytes(data)
        else:
            _append(path.expanduser(), data)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write the incident to {path}: {error.strerror or error}. "
            "Make room there, or give the run another log folder."
        ) from None


def _append(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        # A kill or a full disk may have cut the last line short, and that must not spoil this one.
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        is_cut = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * is_cut + data)


def _fit_to_write(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, and hides the secrets of URLs."""
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, dict):
        return {key: _fit_to_write(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fit_to_write(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
