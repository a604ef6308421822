"""The table of incidents, and the summary below it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from lightning_ballast import names
from lightning_ballast.cli.incidents.reading import Incident, LoggedRun, plain_text

_HEADER = ("time (UTC)", "step", "epoch", "batch", "kind", "lost", "ranks", "module", "second run")
_NUMERIC = ("step", "epoch", "batch", "lost")
_MOST_RECURRING = 5


def lines(runs: Sequence[LoggedRun]) -> Iterator[str]:
    rows: list[Sequence[str] | str] = [_HEADER]
    total, last_step = 0, None
    for run in runs:
        if last_step is not None:
            repeated = 0 if run.first_step is None else max(last_step - run.first_step, 0)
            rows.append(_restart(run, repeated))
            total += repeated
        lost: list[range] = []
        for incident in run.incidents:
            total += (count := _newly_lost(lost, incident.lost_steps))
            rows.append(_row(incident, count))
        last_step = max([each.step for each in run.incidents] + [point.step for point in run.points])
    yield from _aligned(rows)
    incidents = [incident for run in runs for incident in run.incidents]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in incidents).most_common())
    yield ""
    yield plain_text(f"{_counted(len(incidents), 'incident')} in {_counted(len(runs), 'run')}: {kinds}.")
    yield f"Steps lost: {'at least ' * (len(runs) > 1)}{total}." if total else "No lost step is on record."
    yield from map(plain_text, _recurring(runs))
    if recordings := [path for incident in incidents for path in incident.items("recording")]:
        yield plain_text(f"The latest recording is {recordings[-1]}")


def _restart(run: LoggedRun, repeated: int) -> str:
    if run.first_step is None:
        return "-- restart"
    return f"-- restart at step {run.first_step}" + f", which repeats at least {_counted(repeated, 'step')}" * bool(
        repeated
    )


def _newly_lost(lost: list[range], steps: range) -> int:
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


def _aligned(rows: list[Sequence[str] | str]) -> Iterator[str]:
    """Pads the rows into columns, and leaves out a column that is empty in all of them."""
    columns = list(zip(*(row for row in rows if not isinstance(row, str)), strict=True))
    widths = {index: max(map(len, column)) for index, column in enumerate(columns) if any(column[1:])}
    for row in rows:
        pads = ((str.rjust if _HEADER[index] in _NUMERIC else str.ljust, index) for index in widths)
        yield row if isinstance(row, str) else "  ".join(pad(row[index], widths[index]) for pad, index in pads).rstrip()


def _recurring(runs: Sequence[LoggedRun]) -> list[str]:
    subjects: dict[str, Callable[[Incident], list[Any]]] = {
        "rank": lambda incident: incident.ranks,
        "sample": lambda incident: incident.items("samples"),
        "module": lambda incident: [incident.module] if incident.module else [],
    }
    found = []
    for subject, values_of in subjects.items():
        times: Counter[str] = Counter()
        for run in runs:
            # The guard and the rollback may both report one step.
            for _, incidents in groupby(run.incidents, lambda incident: incident.step):
                times.update(list(dict.fromkeys(str(value) for each in incidents for value in values_of(each))))
        counts = times.most_common()
        if repeated := [f"{value} ({count} times)" for value, count in counts if count > 1]:
            found.append(f"The same {subject}: {names.listed(repeated, _MOST_RECURRING)}.")
    return found or ["No rank, sample or module recurs."]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
