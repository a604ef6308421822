"""The report as lines for a terminal."""

from collections import Counter
from collections.abc import Iterator

from lightning_ballast import names
from lightning_ballast.cli.printing import aligned, counted, plain_text
from lightning_ballast.cli.report.account import PARTS, Report, Stop
from lightning_ballast.core.activity import ACTIVITIES, SECTIONS
from lightning_ballast.core.attempts import CRASHES

_PLACES = ACTIVITIES | {"validation": "a validation"}
_LONGEST_DETAIL = 70
_SECONDS_WORTH_A_WORD = 10


def lines(report: Report) -> Iterator[str]:
    yield headline(report)
    if (idle := report.seconds_without_progress or 0) > _SECONDS_WORTH_A_WORD:
        yield f"It has shown no progress for {duration(idle)}."
    if (stop := report.last_stop) is not None:
        yield plain_text(f"It has stopped at {_time(stop.time)} UTC: {stop.cause}. {_detail(stop)}".rstrip())
    yield ""
    rows = [
        [words, duration(seconds), f"{seconds / (report.wall_seconds or 1):.1%}", f"{report.steps.get(part) or ''}"]
        for part, words in PARTS.items()
        if (seconds := report.seconds[part]) or part == "useful"
    ]
    yield from aligned(("", "time", "share", "steps"), rows, ("time", "share", "steps"))
    if report.restarts:
        yield ""
        header = ("restart", "stopped (UTC)", "cause", "at step", "steps lost", "time lost", "detail")
        rows = [_row(number, stop) for number, stop in enumerate(report.restarts, 1)]
        yield from aligned(header, rows, ("restart", "at step", "steps lost", "time lost"))
    totals = {"Restarts": Counter(stop.cause for stop in report.restarts), "Incidents": Counter(report.incidents)}
    closing = [
        plain_text(f"{title}: {', '.join(f'{count:,} {kind}' for kind, count in counts.most_common())}.")
        for title, counts in totals.items()
        if counts.total() > (3 if title == "Restarts" else 0)
    ]
    if closing := closing + [f"Advice: {report.advice}"] * (report.advice is not None):
        yield from ("", *closing)


def headline(report: Report) -> str:
    state = {"running": "is running", "finished": "has finished", "stopped": "stands"}[report.state]
    restarts = f" and {counted(len(report.restarts), 'restart')}" if report.restarts else ""
    return (
        f"The run {state} at step {report.step:,}, after {duration(report.wall_seconds)}{restarts}. "
        f"Useful share: {report.useful_share:.1%}."
    )


def duration(seconds: float) -> str:
    """Gives two units at most.

    >>> [duration(each) for each in (0.012, 59.99, 3599.7, 2_700_000)]
    ['0.01 s', '1 min 00 s', '1 h 00 min', '31 d 06 h']
    """
    if seconds < 59.95:
        return f"{seconds:.{1 + (seconds < 1)}f} s"
    for unit, large, ratio, small in ((1, "min", 60, "s"), (60, "h", 60, "min")):
        if (whole := round(seconds / unit)) < ratio * (60 if large == "min" else 24):
            return f"{whole // ratio} {large} {whole % ratio:02} {small}"
    return "{} d {:02} h".format(*divmod(round(seconds / 3600), 24))


def _row(number: int, stop: Stop) -> list[str]:
    more = "" if stop.step_is_exact else "+"
    cells = (
        number,
        _time(stop.time),
        stop.cause,
        "" if stop.step is None else f"{stop.step}{more}",
        "" if stop.steps_lost is None else f"{stop.steps_lost}{more * (stop.step is not None)}",
        "" if stop.seconds_lost is None else duration(stop.seconds_lost),
        _detail(stop),
    )
    return [plain_text(cell) for cell in cells]


def _detail(stop: Stop) -> str:
    """The ranks at fault, the place unless that was a step, and an exception's words."""
    where = [names.of_ranks(stop.ranks)] if stop.ranks else []
    if stop.cause in CRASHES and stop.activity not in ("step", *SECTIONS):
        where.append(f"in {_PLACES.get(stop.activity, stop.activity)}")
    words = stop.message.partition("\n")[0] if stop.cause == "exception" or not stop.ranks else ""
    words = words if len(words) <= _LONGEST_DETAIL else f"{words[: _LONGEST_DETAIL - 3]}..."
    return ": ".join(filter(None, (", ".join(where), words)))


def _time(text: str) -> str:
    return text[:19].replace("T", " ")
