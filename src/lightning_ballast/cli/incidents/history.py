"""A run's history as the commands see it: its incidents and curves, in the runs between its restarts."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, NamedTuple

from lightning_ballast.cli.incidents.timeline import Span

_WITHHELD = ("skip", "overflow", "spike_skip", "rollback", "crash_skip")


@dataclass(frozen=True)
class Incident:
    """One line of the incident file. A field that an older release did not write is None or empty."""

    fields: dict[str, Any]
    time: str
    step: int
    kind: str

    @property
    def seconds(self) -> float | None:
        """Its time as `time.time` gave it, to half a second."""
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(self.time).timestamp() + 0.5
        return None

    def number(self, name: str) -> float | None:
        return as_number(self.fields.get(name))

    def items(self, name: str) -> list[Any]:
        return leaves(self.fields.get(name))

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
        ranks, world_size = self.items("ranks"), start_of(self.fields).get("world_size")
        if world_size == 1 or self.kind == "preemption":
            return []
        return self.items("rank") if len(ranks) == world_size and self.fields.get("stage") else ranks

    @property
    def lost_steps(self) -> range:
        if isinstance(first := self.fields.get("restore_point"), int):
            return range(first, self.step + ("loss" in self.fields))  # Without a loss, it has come between two steps.
        return range(self.step, self.step + (self.kind in _WITHHELD))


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
    span: Span | None = None
    """Its attempt, if `Checkpoints` has kept a record."""

    @property
    def time(self) -> str:
        if self.span is None:
            return self.incidents[0].time
        return datetime.fromtimestamp(self.span.attempt.began, timezone.utc).isoformat(timespec="microseconds")

    @cached_property
    def withheld(self) -> int:
        """How many of its attempt's steps were skipped or rolled back. One that a restart has redone is left out."""
        lost: list[range] = []
        kept = range(0) if self.span is None else self.span.kept
        ranges = (incident.lost_steps for incident in self.incidents if incident.lost_steps.stop <= kept.stop)
        return min(sum(newly_lost(lost, range(max(each.start, kept.start), each.stop)) for each in ranges), len(kept))


@dataclass
class History:
    """The runs in their order, and what could not be read."""

    runs: list[LoggedRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def newly_lost(lost: list[range], steps: range) -> int:
    """Counts the steps that are not yet in `lost`, and adds them.

    A rollback also covers steps that were skipped before it. `lost` holds ranges in order.
    """
    count = len(steps)
    while steps and lost and lost[-1].stop > steps.start:
        earlier = lost.pop()
        count -= len(range(max(earlier.start, steps.start), min(earlier.stop, steps.stop)))
        steps = range(min(earlier.start, steps.start), max(earlier.stop, steps.stop))
    if steps:
        lost.append(steps)
    return count


def start_of(line: dict[str, Any]) -> dict[str, Any]:
    return line["run_start"] if has_fields(line.get("run_start"), time=str, step=int) else {}


def leaves(value: Any) -> list[Any]:
    """The values inside nested lists and dicts, without the nulls."""
    if not isinstance(value, list | dict):
        return [] if value is None else [value]
    members = list(value.values() if isinstance(value, dict) else value)
    is_flat = {type(member) for member in members} <= {int, float, str}
    return members if is_flat else [leaf for member in members for leaf in leaves(member)]


def has_fields(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in kinds.items())


def as_number(value: Any) -> float | None:
    """Returns the value as a number, if it is one. One that is not finite stands in the file as a string."""
    return float(value) if isinstance(value, int | float) or value in ("nan", "inf", "-inf") else None
