"""Reads the incidents and the curves below a log folder, and sorts them into the runs between restarts."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lightning_ballast import names
from lightning_ballast.core.incidents import CURVES, INCIDENTS
from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Location, entries, exists, is_file
from lightning_ballast.redaction import redacted

_DEPTH = 4
"""How far below the given folder a logger's may lie, as in `lightning_logs/version_3`."""
_WITHHELD = ("skip", "overflow", "spike_skip", "rollback")


@dataclass(frozen=True)
class Incident:
    """One line of the incident file. A field that an older release did not write is None or empty."""

    fields: dict[str, Any]
    time: str
    step: int
    kind: str

    def number(self, name: str) -> float | None:
        return _number(self.fields.get(name))

    def items(self, name: str) -> list[Any]:
        return _leaves(self.fields.get(name))

    @cached_property
    def module(self) -> str:
        """The likeliest origin. Where a bad loss has spoiled all gradients, they name no one."""
        has_a_bad_loss = any(isinstance(loss, str) for loss in self.items("losses"))
        is_about_weights = self.kind == "replica_mismatch"
        suspects = self.items("parameters") if is_about_weights else [] if has_a_bad_loss else self.items("modules")
        return str(next(iter(self.items("module") + suspects), ""))

    @cached_property
    def ranks(self) -> list[Any]:
        """Those that stand out. Neither a rank that was told to stop does, nor the only one.

        A loss that is gathered from all ranks is bad on all, and then the rank where it began stands out.
        """
        ranks, world_size = self.items("ranks"), _start_of(self.fields).get("world_size")
        if world_size == 1 or self.kind == "preemption":
            return []
        return self.items("rank") if len(ranks) == world_size and self.fields.get("stage") else ranks

    @property
    def lost_steps(self) -> range:
        if self.kind not in _WITHHELD:
            return range(0)
        first = self.fields.get("restore_point")
        return range(first if isinstance(first, int) else self.step, self.step + 1)


class Point(NamedTuple):
    """One step of a curve."""

    step: int
    optimizer: int
    loss: float
    norm: float


@dataclass
class LoggedRun:
    """What was written between two restarts."""

    first_step: int | None
    incidents: list[Incident] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)


@dataclass
class History:
    """The runs in their order, and what could not be read."""

    runs: list[LoggedRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_history(place: Location) -> History:
    """Reads all that is in or below `place`, which is a folder or an incident file."""
    history = History()
    try:
        if not exists(place):
            raise StorageError(f"{place} does not exist. Give the run's log folder, or a folder above it.")
        files = [(INCIDENTS, place), *_files(place.parent, 0, CURVES)] if is_file(place) else _find(place)
        runs = _runs([file for name, file in files if name == INCIDENTS], history.problems)
        for file in (file for name, file in files if name == CURVES):
            for line in _lines(file, history.problems, points=list):
                if (run := runs.get(_start_of(line).get("time"))) is not None:
                    run.points += filter(None, map(_point, line["points"]))
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename or place}: {error.strerror}.") from None
    if not runs:
        cause = " ".join(history.problems) or f"{files[0][1]} is empty."
        raise StorageError(plain_text(f"There is no incident to show. {cause}"))
    history.runs = sorted(runs.values(), key=lambda run: run.incidents[0].time)
    return history


def plain_text(text: object) -> str:
    r"""Escapes the text, since a name from the user's model must not act on the terminal, or break a row.

    >>> print(plain_text("a\x1b[2J\nb"))
    a\x1b[2J\nb
    """
    if (shown := redacted(str(text))).isprintable():
        return shown
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in shown)


def _find(folder: Location) -> list[tuple[str, Location]]:
    if not (files := list(_files(folder, _DEPTH, INCIDENTS, CURVES))) or INCIDENTS not in dict(files):
        raise StorageError(
            f"There is no {INCIDENTS}.jsonl in {folder}, or up to {_DEPTH} folders below it. Either the run has had "
            "no incident, or its log folder is another."
        )
    return sorted(files, key=lambda each: each[0] != INCIDENTS)


def _files(folder: Location, depth: int, *kinds: str) -> Iterator[tuple[str, Location]]:
    for entry, is_folder in sorted(entries(folder).items()):
        if not is_folder and (kind := entry.name.removesuffix(".jsonl")) in kinds:
            yield kind, entry
        elif is_folder and entry.name in kinds:
            yield from ((entry.name, file) for file in sorted(entries(entry)))
        elif is_folder and depth and not entry.name.startswith(".") and not entry.name.endswith(".ckpt"):
            yield from _files(entry, depth - 1, *kinds)


def _runs(files: list[Location], problems: list[str]) -> dict[Any, LoggedRun]:
    """Sorts the incidents into runs.

    A line from an older release does not tell its run. There, a step that goes back shows a restart.
    """
    runs: dict[Any, LoggedRun] = {}
    restarts = latest = 0
    for file in files:
        for line in _lines(file, problems, time=str, step=int, kind=str):
            restarts, latest, start = restarts + (line["step"] < latest), line["step"], _start_of(line)
            run = runs.setdefault(start.get("time", (file.parent, restarts)), LoggedRun(start.get("step")))
            # All of a long file is in memory at once, and only the first of these many names is shown.
            line |= {name: _leaves(line.get(name))[:1] for name in ("modules", "parameters")} | {"message": ""}
            run.incidents.append(Incident(line, line["time"], line["step"], line["kind"]))
    return runs


def _start_of(line: dict[str, Any]) -> dict[str, Any]:
    return line["run_start"] if _has(line.get("run_start"), time=str, step=int) else {}


def _lines(file: Location, problems: list[str], **kinds: type) -> Iterator[dict[str, Any]]:
    damaged = []
    for number, data in enumerate(io.BytesIO(file.read_bytes()), 1):
        text = data.decode("utf-8-sig", "replace")
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if _has(line, **kinds):
            yield line
        elif text.strip():
            damaged.append(str(number))
    if damaged:
        problems.append(f"In {file}, line {names.listed(damaged)} is cut short or is not Ballast's, and is left out.")


def _leaves(value: Any) -> list[Any]:
    """The values inside nested lists and dicts, without the nulls."""
    if not isinstance(value, list | dict):
        return [] if value is None else [value]
    members = list(value.values() if isinstance(value, dict) else value)
    is_flat = {type(member) for member in members} <= {int, float, str}
    return members if is_flat else [leaf for member in members for leaf in _leaves(member)]


def _has(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in kinds.items())


def _point(values: Any) -> Point | None:
    match values:
        case [int(step), int(optimizer), loss, norm] if (size := _number(norm)) is not None:
            return Point(step, optimizer, math.nan if (value := _number(loss)) is None else value, size)
    return None


def _number(value: Any) -> float | None:
    """Returns the value as a number, if it is one. One that is not finite stands in the file as a string."""
    return float(value) if isinstance(value, int | float) or value in ("nan", "inf", "-inf") else None
