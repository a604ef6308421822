"""An incident goes to loguru, to the user's loggers and to a file."""

import json
import math
from datetime import datetime, timezone
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_ballast import log
from lightning_ballast.core.host import Host
from lightning_ballast.errors import StorageError

INCIDENT_FILE = "ballast_incidents.jsonl"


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
    _append(folder, json.dumps(_without_nan(record), allow_nan=False))


def _append(folder: str, line: str) -> None:
    path = f"{folder.rstrip('/')}/{INCIDENT_FILE}"
    try:
        filesystem = get_filesystem(folder)
        filesystem.makedirs(folder, exist_ok=True)
        # A kill or a full disk may have cut the last line short, and that must not spoil this one.
        is_cut = filesystem.exists(path) and filesystem.size(path) and filesystem.cat_file(path, start=-1) != b"\n"
        with filesystem.open(path, "ab") as file:
            file.write(b"\n" * bool(is_cut) + line.encode() + b"\n")
    except OSError as error:
        raise StorageError(
            f"Cannot write the incident to {path}: {error.strerror or error}. "
            "Make room there, or give the run another log folder."
        ) from None


def _without_nan(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
