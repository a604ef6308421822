"""An incident goes to loguru, to the user's loggers and to a file."""

import json
import math
import os
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lightning_ballast import log
from lightning_ballast.core.host import Host
from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Url, locate

INCIDENT_FILE = "ballast_incidents.jsonl"
INCIDENT_FOLDER = "ballast_incidents"


def report_incident(
    host: Host,
    kind: str,
    message: str,
    *,
    step: int,
    count: int,
    routine: bool = False,
    **details: Any,
) -> None:
    """Call it on all ranks."""
    (log.info if routine else log.warning)(message)
    host.log({f"incidents/{kind}": float(count)})
    with host.group.failing_together():
        if host.group.rank == 0:
            write_incident(host.log_folder, kind, message, step=step, count=count, **details)


def write_incident(folder: str, kind: str, message: str, *, step: int, count: int, **details: Any) -> None:
    """It needs no other rank."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"time": now, "step": step, "kind": kind, "count": count, "message": message, **details}
    _record(folder, json.dumps(_without_nan(record), allow_nan=False))


def _record(log_folder: str, line: str) -> None:
    folder, data = locate(log_folder), f"{line}\n".encode()
    path = folder / INCIDENT_FILE
    try:
        if isinstance(path, Url):  # A bucket cannot append, and rewriting one file could lose another job's line.
            name = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:8]}.jsonl"
            (path := folder / INCIDENT_FOLDER / name).write_bytes(data)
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
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
