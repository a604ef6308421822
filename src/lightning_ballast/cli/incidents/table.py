"""The table of incidents, and the summary below it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from lightning_ballast import names
from lightning_ballast.cli.incidents.history import Incident, LoggedRun, newly_lost
from lightning_ballast.cli.printing import aligned, counted, plain_text

_HEADER = ("time (UTC)", "step", "epoch", "batch", "kind", "lost", "ranks", "module", "second run")
_NUMERIC = ("step", "epoch", "batch", "lost")
_MOST_RECURRING = 5


def lines(runs: Sequence[LoggedRun]) -> Iterator[str]:
    rows: list[Sequence[str] | str] = []
    total, last_step, is_exact = 0, None, True
    for run in runs:
        repeated, is_known = _repeated(run, last_step)
        if last_step is not None and (run.span is None or run.span.before is None or run.span.is_a_restart):
            rows.append(_restart(run, repeated, is_known))
            is_exact &= is_known
        lost: list[range] = []
        counts = [newly_lost(lost, incident.lost_steps) for incident in run.incidents]
        rows += map(_row, run.incidents, counts)
        total += repeated + (sum(counts) if run.span is None else run.withheld)
        steps = [each.step for each in run.incidents] + [point.step for point in run.points]
        last_step = max(steps) if run.span is None else run.span.attempt.step
    yield from aligned(_HEADER, rows, _NUMERIC)
    incidents = [incident for run in runs for incident in run.incidents]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in incidents).most_common())
    yield ""
    yield plain_text(f"{counted(len(incidents), 'incident')} in {counted(len(runs), 'start')}: {kinds}.")
    yield f"Steps lost: {'at least ' * (not is_exact)}{total}." if total else "No lost step is on record."
    yield from map(plain_text, _recurring(runs))
    if recordings := [path for incident in incidents for path in incident.items("recording")]:
        yield plain_text(f"The latest recording is {recordings[-1]}")


def _repeated(run: LoggedRun, last_step: int | None) -> tuple[int, bool]:
    """The steps that a run takes again, and whether that is all. Without a record, the last incident has to tell."""
    if run.span is None or (ended := run.span.before) is None:
        return 0 if run.first_step is None or last_step is None else max(last_step - run.first_step, 0), False
    return ended.cost or 0, ended.attempt.is_exact or ended.attempt.cause != "kill" or not ended.taken


def _restart(run: LoggedRun, repeated: int, is_known: bool) -> str:
    if run.first_step is None:
        return "-- restart"
    cost = f", which repeats {'at least ' * (not is_known)}{counted(repeated, 'step')}" if repeated else ""
    return f"-- restart at step {run.first_step}{cost}"


def _row(incident: Incident, lost: int) -> list[str]:
    again = incident.fields.get("reproducible")
    cells = (
        incident.time[:19].replace("T", " "),
        incident.step,
        *("".join(map(str, incident.items(name))) for name in ("epoch", "batch")),
        incident.kind,
        lost or "",
        names.listed(map(str, incident.ranks), 4),
        incident.module,
        "" if again is None else "same" if again else "differs",
    )
    return [plain_text(cell) for cell in cells]


def _recurring(runs: Sequence[LoggedRun]) -> list[str]:
    subjects: dict[str, Callable[[Incident], list[Any]]] = {
        "rank": lambda incident: incident.ranks,
        "sample": lambda incident: incident.items("samples"),
        "module": lambda incident: [incident.module] if incident.module else [],
    }
    found, occasions = [], _occasions(runs)
    for subject, values_of in subjects.items():
        times: Counter[str] = Counter()
        for incidents in occasions:
            times.update(list(dict.fromkeys(str(value) for each in incidents for value in values_of(each))))
        counts = times.most_common()
        if repeated := [f"{value} ({count} times)" for value, count in counts if count > 1]:
            found.append(f"The same {subject}: {names.listed(repeated, _MOST_RECURRING)}.")
    return found or ["No rank, sample or module recurs."]


def _occasions(runs: Sequence[LoggedRun]) -> list[list[Incident]]:
    """The incidents by step, since the guard and the rollback may both report one.

    A bad step that a restart has taken again is one occasion, or each of its samples would seem to recur.
    """
    found: list[list[Incident]] = []
    bad_steps: dict[int, list[Incident]] = {}
    for run in runs:
        if run.span is None or run.span.before is None:
            bad_steps = {}
        for step, grouped in groupby(run.incidents, lambda incident: incident.step):
            incidents = list(grouped)
            is_a_bad_step = run.span is not None and any(each.lost_steps for each in incidents)
            if is_a_bad_step and step in bad_steps:
                bad_steps[step] += incidents
                continue
            found.append(incidents)
            if is_a_bad_step:
                bad_steps[step] = incidents
    return found
