"""Asks the ranks for their reports, and tells from those whether the run hangs, and whom the others wait for."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ballast import names
from lightning_ballast.core.activity import ACTIVITIES
from lightning_ballast.strategy.store import JsonStore

Note = float | str | None
"""What speaks for a rank that cannot answer: the `time.time` until which it is within its limit, or why it has left."""
FINISHED = "has finished training"
_ENDED = "ended"
_MOST_SUSPENSIONS = 1000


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
    """Why the run hangs, and which ranks the others wait for."""

    cause: str
    """It is "stuck", "dead", "holds_gil", "collective_mismatch" or "stuck_collective"."""
    ranks: list[int]
    step: int
    phase: str | None
    """That of the first of the `ranks`, if it could tell."""
    message: str


class Polls:
    """Collects a report from each rank, through the store.

    Each rank reads one key at each tick. A rank that is overdue opens a poll by replacing that key. Every rank then
    posts one report, and only the opener reads them. So the traffic grows with the ranks, and not with their square.
    """

    def __init__(
        self,
        store: JsonStore,
        rank: int,
        size: int,
        make_report: Callable[[], Report],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._rank, self._size, self._make_report = store, rank, size, make_report
        self._now = now
        self._lag = time.time() - self._now()
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=_MOST_SUSPENSIONS)
        """The middle of each, as `time.time` gives it, and its seconds."""
        self._latest: Any = None
        self.answered_at = -float("inf")

    @property
    def has_ended(self) -> bool:
        """Whether some rank has reported a hang."""
        return self._latest == _ENDED

    def answer(self) -> None:
        """Posts this rank's report, if there is a new poll."""
        self._notice_a_suspension()
        earlier, self._latest = self._latest, self._store.read("poll")
        if self._latest not in (earlier, _ENDED):
            self._store.post(f"report/{self._rank}", [self._latest, asdict(self._make_report())])
            self._store.count(f"answers/{self._latest}", 1)
            self.answered_at = self._now()

    def open(self) -> bool:
        """Tells whether this rank was the first to open the next poll, and so is to collect the answers."""
        number = 0 if self._latest is None else self._latest[0] + 1
        is_first = self._store.replace("poll", self._latest, [number, self._rank])
        self.answer()
        return is_first

    def collect(self, seconds: float) -> tuple[dict[int, Report], dict[int, Note]]:
        """Returns the reports, and the last note of each rank that has not answered in that time."""
        deadline = self._now() + seconds
        while self._store.count(f"answers/{self._latest}") < self._size and self._now() < deadline:
            time.sleep(0.1)
        reports, silent = {}, {}
        for rank in range(self._size):
            poll, report = self._store.read(f"report/{rank}") or (None, {})
            if poll == self._latest:
                reports[rank] = Report(**report)
            else:
                silent[rank] = self._note_of(rank)
        return reports, silent

    def leave_note(self, note: Note) -> None:
        """Posts what speaks for this rank when it cannot answer."""
        self._store.post(f"note/{self._rank}", [time.time(), note])

    def end(self) -> None:
        self._store.post("poll", _ENDED)
        self._latest = _ENDED

    def _note_of(self, rank: int) -> Note:
        """Reads a rank's note. One that holds the GIL cannot put its deadline off after a suspension, so this does."""
        written_at, note = self._store.read(f"note/{rank}") or (0.0, None)
        self._notice_a_suspension()
        if isinstance(note, float):
            return note + sum(seconds for middle, seconds in self._suspensions if middle > written_at)
        return note

    def _notice_a_suspension(self) -> None:
        if (seconds := time.time() - self._now() - self._lag) > 1:
            self._suspensions.append((time.time() - seconds / 2, seconds))
            self._lag += seconds


def diagnose(reports: Mapping[int, Report], silent: Mapping[int, Note], dumped: set[int]) -> Finding | None:
    """Tells why the run hangs, from the reports and from the last note of each `silent` rank.

    The ranks in `dumped` have left their stack. It gives None while some rank is paused or within its limit, since the
    others may be waiting for just that one.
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
        return "stuck", stuck, f"stuck in {ACTIVITIES[first.phase]}, for {first.seconds:.0f} s."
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
