"""Tells from the ranks' reports whether the run hangs, and which ranks the others wait for."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_ballast import names

Note = float | str | None
"""What speaks for a rank that cannot answer: the `time.time` until which it is within its limit, or why it has left."""
FINISHED = "has finished `fit`"
_PLACES = {
    "data": "its training loader",
    "forward": "the forward",
    "backward": "the backward",
    "optimizer": "the optimizer's step",
    "other": "the hooks around a step",
    "validation": "a validation batch",
    "validation data": "its validation loader, or the hooks at a validation's start",
    "validation end": "the hooks at a validation's end",
    "epoch change": "the hooks between two epochs",
    "saving": "the save of a checkpoint",
    "start-up": "the start-up",
    "training end": "the hooks at the end of training",
}


@dataclass(frozen=True)
class Report:
    """What a rank says of itself when it is asked."""

    step: int
    phase: str
    seconds: float
    is_overdue: bool
    stack: str = ""
    is_in_a_collective: bool = False
    has_lost_a_peer: bool = False
    """Whether a collective has raised on this rank."""
    counts: dict[str, int] = field(default_factory=dict)
    recent: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    cause: str
    """It is "stuck", "dead", "holds_gil", "collective_mismatch" or "stuck_collective"."""
    ranks: list[int]
    step: int
    phase: str | None
    """That of the first of the `ranks`, if it could tell."""
    message: str


def diagnose(reports: Mapping[int, Report], silent: Mapping[int, Note], dumped: set[int]) -> Finding | None:
    """`silent` has the last note of each rank that did not answer. Those in `dumped` have left their stack.

    It gives None while some rank is paused or within its limit, since the others may be waiting for just that one.
    """
    has_failed = any(report.has_lost_a_peer for report in reports.values())
    is_excused = any(isinstance(note, float) and note > time.time() for note in silent.values())
    if not has_failed and (is_excused or not all(report.is_overdue for report in reports.values())):
        return None
    if gone := [rank for rank, note in silent.items() if note != FINISHED]:
        step = min(report.step for report in reports.values())
        if holding := [rank for rank in gone if rank in dumped]:
            return Finding("holds_gil", holding, step, None, f"{_named(holding)} stuck in code that holds the GIL.")
        note = f" Rank {gone[0]} {silent[gone[0]]}." if isinstance(silent[gone[0]], str) else ""
        return Finding("dead", gone, step, None, f"{_named(gone)} dead, stopped or cut off.{note}")
    cause, ranks, what = _among_those_present(reports)
    return Finding(cause, ranks, reports[ranks[0]].step, reports[ranks[0]].phase, f"{_named(ranks)} {what}")


def _among_those_present(reports: Mapping[int, Report]) -> tuple[str, list[int], str]:
    advice = "All ranks must run the same collectives, and so log the same keys with `sync_dist`."
    if calls := _first_disagreement(reports):
        kinds = " and ".join(f"`{kind}`" for kind in dict.fromkeys(calls.values()))
        return "collective_mismatch", _odd_ones(calls), f"in different collectives: {kinds}. {advice}"
    behind = _behind(reports)
    is_anyone_in_a_collective = any(report.is_in_a_collective for report in reports.values())
    if stuck := [rank for rank in behind if not reports[rank].is_in_a_collective] or (
        [] if is_anyone_in_a_collective else sorted(reports)
    ):
        first = reports[stuck[0]]
        return "stuck", stuck, f"stuck in {_PLACES[first.phase]}, for {first.seconds:.0f} s."
    stacks = {rank: report.stack for rank, report in reports.items()}
    if len(set(stacks.values())) > 1:
        return "collective_mismatch", _odd_ones(stacks), f"in different collectives. {advice}"
    return "stuck_collective", sorted(reports), "all in one collective, which does not end. Suspect the network."


def _first_disagreement(reports: Mapping[int, Report]) -> dict[int, str]:
    """Each rank's call, for the earliest collective that is not the same on all that have begun it."""
    calls: dict[str, dict[int, str]] = {}
    for rank, report in reports.items():
        for place, call in report.recent.items():
            calls.setdefault(place, {})[rank] = call
    return next((by_rank for by_rank in calls.values() if len(set(by_rank.values())) > 1), {})


def _behind(reports: Mapping[int, Report]) -> list[int]:
    """The ranks that have yet to begin a collective that another waits in, and that themselves wait for no one."""
    counts: dict[str, set[int]] = {}
    for report in reports.values():
        for group, count in report.counts.items():
            counts.setdefault(group, set()).add(count)
    return [
        rank
        for rank, report in sorted(reports.items())
        if any(count < max(counts[group]) for group, count in report.counts.items())
        and all(count == min(counts[group]) for group, count in report.counts.items())
    ]


def _odd_ones(values: Mapping[int, str]) -> list[int]:
    """The ranks outside the majority, or all of them if there is none."""
    usual, votes = Counter(values.values()).most_common(1)[0]
    return sorted(rank for rank, value in values.items() if value != usual or 2 * votes <= len(values))


def _named(ranks: list[int]) -> str:
    return f"Rank {ranks[0]} is" if len(ranks) == 1 else f"Ranks {names.listed(map(str, ranks), 8)} are"
