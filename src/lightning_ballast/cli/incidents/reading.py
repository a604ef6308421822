"""Reads the attempts, the incidents and the curves below a folder, and sorts them into the runs between restarts."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

from lightning_ballast import names
from lightning_ballast.cli.incidents.history import (
    History,
    Incident,
    LoggedRun,
    Point,
    as_number,
    has_fields,
    leaves,
    start_of,
)
from lightning_ballast.cli.incidents.timeline import Span, lay_out
from lightning_ballast.cli.printing import plain_text
from lightning_ballast.core import attempts
from lightning_ballast.core.heartbeat import Heartbeat
from lightning_ballast.core.incidents import CURVES, INCIDENTS
from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Location, entries, exists, is_file, locate
from lightning_ballast.redaction import is_redacted, redacted, with_secrets_of

_DEPTH = 4
"""How far below the given folder a logger's may lie, as in `lightning_logs/version_3`."""


def read_history(place: Location) -> History:
    """Reads all that is in or below `place`, which is a folder or an incident file.

    Only the record of a run's attempts tells a run with no incident from a wrong folder.
    """
    with _reading(place):
        files = [(INCIDENTS, place), *_files(place.parent, 0, CURVES)] if is_file(place) else _find(place)
        history = _read(files)
    if any(run.incidents or (run.span is not None and not history.problems) for run in history.runs):
        return history
    if not (incident_files := [file for kind, file in files if kind == INCIDENTS]):
        raise StorageError(
            f"There is no {INCIDENTS}.jsonl in {place}, or up to {_DEPTH} folders below it. Either the run has had "
            "no incident, or its log folder is another."
        )
    cause = " ".join(history.problems) or f"{incident_files[0]} is empty."
    raise StorageError(plain_text(f"There is no incident to show. {cause}"))


def read_run(folder: Location) -> History:
    """Reads the one run whose record is in or below `folder`."""
    with _reading(folder):
        files = [] if is_file(folder) else _find(folder)
        records = [record.parent for kind, record in files if kind == attempts.FOLDER]
        if folder in records:  # Other runs may lie below it.
            files = [(kind, file) for kind, file in files if kind != attempts.FOLDER or file.parent == folder]
            records = [folder]
        if len(records) > 1:
            found = names.listed(map(str, records), 3)
            raise StorageError(plain_text(f"{folder} holds {len(records)} runs: {found}. Give the folder of one."))
        history = _read(files) if records else History()
    if runs := [run for run in history.runs if run.span is not None]:
        return History(runs, history.problems)
    way_out = "Only `Checkpoints` keeps one, alone or in `Protection`. Give the folder in which that has saved."
    cause = " ".join(history.problems) or way_out
    raise StorageError(plain_text(f"There is no record of a run in {folder}. {cause}"))


@contextmanager
def _reading(place: Location) -> Iterator[None]:
    try:
        if not exists(place):
            raise StorageError(f"{place} does not exist. Give the run's folder, or a folder above it.")
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename or place}: {error.strerror}.") from None


def _read(files: list[tuple[str, Location]]) -> History:
    problems: list[str] = []
    runs: dict[Any, LoggedRun] = {}
    logs: dict[Location, None] = {}
    for record in (file for kind, file in files if kind == attempts.FOLDER):
        spans = _spans(record.parent, problems)
        runs |= {span.attempt.job: LoggedRun(span.attempt.first_step, span=span) for span in spans}
        logs |= dict.fromkeys(filter(None, (_log_folder_of(span, record) for span in spans)))
    _add_incidents(runs, files, problems)
    # Without `Protection`, they lie with the logger's files. A folder that was moved or copied has its own by now.
    lacking = {job: run for job, run in runs.items() if not run.incidents}
    for folder in logs.keys() - {file.absolute().parent for _, file in files} if lacking else ():
        try:
            _add_incidents(dict(lacking), list(_files(folder, 0, INCIDENTS, CURVES)), problems)
        except OSError as error:
            problems.append(f"The incidents in {folder} are left out. {error}")
    for run in runs.values():
        _add_the_kill(run)
    return History(sorted(runs.values(), key=lambda run: run.time), problems)


def _spans(folder: Location, problems: list[str]) -> list[Span]:
    found = attempts.read_attempts(folder)
    if damaged := [file.name for file, attempt in found.items() if attempt is None]:
        problems.append(f"In {folder / attempts.FOLDER}, {names.listed(damaged, 3)} is damaged, and is left out.")
    if not (whole := list(filter(None, found.values()))):
        return []
    is_live = False
    if whole[-1].cause == "kill" and not whole[-1].has_an_incident:  # So it reads for as long as it runs.
        is_live = Heartbeat(folder).is_alive(whole[-1].job)
        again = attempts.read_attempts(folder, last=1).values()  # It may have ended in the meantime.
        whole[-1] = next((each for each in again if each and each.job == whole[-1].job), whole[-1])
    return lay_out(whole, is_live=is_live and whole[-1].cause == "kill")


def _log_folder_of(span: Span, record: Location) -> Location | None:
    """A URL that a file names is asked only if it is on the server which the user has named."""
    named = span.attempt.log_folder
    if "://" not in named:
        return locate(named) if named.isprintable() and named else None
    given = redacted(str(record))
    is_beside = named.split("/")[:3] == given.split("/")[:3] and named.count("::") == given.count("::")
    return locate(usable) if is_beside and not is_redacted(usable := with_secrets_of(str(record), named)) else None


def _add_incidents(runs: dict[Any, LoggedRun], files: list[tuple[str, Location]], problems: list[str]) -> None:
    """Sorts the incidents and the curves into the runs, and adds the runs that have no record.

    A line from an older release does not tell its run. There, a step that goes back shows a restart.
    """
    restarts = latest = 0
    for file in (file for kind, file in files if kind == INCIDENTS):
        for line in _lines(file, problems, time=str, step=int, kind=str):
            restarts, latest = restarts + (line["step"] < latest), line["step"]
            run = runs.setdefault(_run_of(line) or (file.parent, restarts), LoggedRun(None))
            run.first_step = start_of(line).get("step") if run.first_step is None else run.first_step
            # All of a long file is in memory at once, and only the first of these many names is shown.
            line |= {name: leaves(line.get(name))[:1] for name in ("modules", "parameters")}
            line |= dict.fromkeys(("message", "stack", "stacks"))
            is_a_kill = line["kind"] == "hang" and line.get("cause") == "dead"  # `Watchdog` has found a rank gone.
            run.incidents.append(Incident(line, line["time"], line["step"], "crash" if is_a_kill else line["kind"]))
    for file in (file for kind, file in files if kind == CURVES):
        for line in _lines(file, problems, points=list):
            if (owner := runs.get(_run_of(line))) is not None:
                owner.points += filter(None, map(_point, line["points"]))


def _add_the_kill(run: LoggedRun) -> None:
    """A kill becomes a line of the incident file only with the next start, and that line has the next start's time."""
    if (span := run.span) is None or span.is_live or span.attempt.cause != "kill" or span.attempt.has_an_incident:
        return
    time = datetime.fromtimestamp(span.end, timezone.utc).isoformat(timespec="seconds")
    others = [incident for incident in run.incidents if incident.kind != "crash"]
    run.incidents = [*others, Incident({}, time, span.attempt.step, "crash")]


def _run_of(line: dict[str, Any]) -> str | None:
    return line["run_start"]["job"] if has_fields(line.get("run_start"), job=str) else start_of(line).get("time")


def _find(folder: Location) -> list[tuple[str, Location]]:
    return list(_files(folder, _DEPTH, INCIDENTS, CURVES))


def _files(folder: Location, depth: int, *kinds: str) -> Iterator[tuple[str, Location]]:
    for entry, is_folder in sorted(entries(folder).items()):
        if not is_folder and (kind := entry.name.removesuffix(".jsonl")) in kinds:
            yield kind, entry
        elif is_folder and entry.name == attempts.FOLDER:
            yield from [(entry.name, entry)] if depth else []
        elif is_folder and entry.name in kinds:
            yield from ((entry.name, file) for file in sorted(entries(entry)))
        elif is_folder and depth and not entry.name.startswith(".") and not entry.name.endswith(".ckpt"):
            yield from _files(entry, depth - 1, *kinds)


def _lines(file: Location, problems: list[str], **kinds: type) -> Iterator[dict[str, Any]]:
    damaged = []
    for number, data in enumerate(io.BytesIO(file.read_bytes()), 1):
        text = data.decode("utf-8-sig", "replace")
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if has_fields(line, **kinds):
            yield line
        elif text.strip():
            damaged.append(str(number))
    if damaged:
        problems.append(f"In {file}, line {names.listed(damaged)} is cut short or is not Ballast's, and is left out.")


def _point(values: Any) -> Point | None:
    match values:
        case [int(step), int(optimizer), loss, norm] if (size := as_number(norm)) is not None:
            return Point(step, optimizer, math.nan if (value := as_number(loss)) is None else value, size)
    return None
