"""An incident goes to loguru, to the user's loggers and to a file."""

import json
import math
import os
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lightning_ballast import log
from lightning_ballast.core.faults import Fault
from lightning_ballast.core.host import Host
from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Url, locate

INCIDENTS, CURVES = "ballast_incidents", "ballast_curves"
"""Each names a file of JSON lines, less its suffix. In a bucket it names a folder with one file for each line."""


def report_incident(
    host: Host,
    kind: str,
    message: str,
    *,
    step: int,
    count: int,
    routine: bool = False,
    may_be_lost: bool = False,
    **details: Any,
) -> None:
    """Call it on all ranks. Unless the line `may_be_lost`, all raise if it cannot be written."""
    (log.info if routine else log.warning)(message)
    host.log({f"incidents/{kind}": float(count)})
    try:
        with host.group.failing_together():
            if host.group.rank == 0:
                details["run_start"] = host.run_start
                write_incident(host.log_folder, kind, message, step=step, count=count, **details)
    except StorageError as error:
        if not may_be_lost:
            raise
        log.warning(str(error))


def report_fault(host: Host, kind: str, message: str, fault: Fault, **details: Any) -> None:
    """An investigation's recordings may be what has filled the disk, and it must never be why a run ends."""
    report_incident(host, kind, message, may_be_lost=bool(fault.findings), **fault.fields(), **details)


def write_incident(folder: str, kind: str, message: str, *, step: int, count: int, **details: Any) -> None:
    """It needs no other rank."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"time": now, "step": step, "kind": kind, "count": count, "message": message, **details}
    append_line(folder, INCIDENTS, record)


def append_line(log_folder: str, name: str, record: dict[str, Any]) -> None:
    folder, data = locate(log_folder), f"{json.dumps(_without_nan(record), allow_nan=False)}\n".encode()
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


def _without_nan(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
