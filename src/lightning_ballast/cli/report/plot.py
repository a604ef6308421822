"""Draws the loss over wall time, with the restarts and the incidents marked, above a bar of the time's parts."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_ballast.cli import figures
from lightning_ballast.cli.incidents.history import LoggedRun
from lightning_ballast.cli.incidents.timeline import Span
from lightning_ballast.cli.printing import plain_text
from lightning_ballast.cli.report.account import PARTS, Report
from lightning_ballast.cli.report.text import headline

_LOSS, _REDONE, _NO_STEPS = "#0072b2", "#e69f00", "#eceef0"
_MARKS = {"kill": "#d55e00", "exception": "#8c2d04", "hang": "#7b3294", "preemption": "#009e73"}
_PART_COLOURS = {"useful": _LOSS, "data": "#56b4e9", "validation": "#a6dba0", "saves": "#009e73", "redone": _REDONE}
_PART_COLOURS |= {"start_up": "#9aa0a6", "loads": "#5f6368", "rolled_back": "#d55e00", "hangs": "#7b3294"}
_PART_COLOURS |= {"not_running": "#dadce0", "other": "#202124"}
_ENDINGS = ("crash", "exception", "hang", "preemption")
"""The incidents that are drawn as restarts."""
_MOST_ROWS, _LONGEST_LABEL, _MOST_LINES = 10, 30, 40
_UNITS = ((3 * 86_400, 86_400, "days"), (3 * 3600, 3600, "hours"), (300, 60, "minutes"), (-math.inf, 1, "seconds"))


def draw(path: Path, report: Report, runs: Sequence[LoggedRun]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    spans = [run.span for run in runs if run.span is not None]
    unit, unit_name = next((unit, name) for least, unit, name in _UNITS if report.wall_seconds > least)
    clock = _Clock(spans[0].attempt.began, unit)
    events = _events(runs, clock)
    # An incident's kind comes from a file, and must not be read as TeX.
    with rc_context({"text.usetex": False, "text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        heights = [3.2, 0.2 * len(events) + 0.15, 0.3]
        figure = Figure(figsize=(10, sum(heights) + 1.6), dpi=110, layout="constrained")
        loss, marks, bar = figure.subplots(3, height_ratios=heights)
        figure.suptitle(headline(report), x=0.01, ha="left", fontweight="bold")
        marks.sharex(loss)
        _draw_losses(loss, spans, clock)
        _draw_events(marks, loss, events)
        end = max(report.wall_seconds / unit, 1e-3)
        marks.set(xlabel=f"{unit_name} since {report.began[:16].replace('T', ' ')} UTC", xlim=(0, 1.005 * end))
        _draw_parts(bar, report)
        figures.save(figure, path)


class _Clock:
    """Turns a time into its place on the axis."""

    def __init__(self, began: float, unit: float) -> None:
        self._began, self._unit = began, unit

    def __call__(self, time: float) -> float:
        return (time - self._began) / self._unit


def _events(runs: Sequence[LoggedRun], clock: _Clock) -> dict[str, list[float]]:
    """The places of the stops by their cause, and then those of the other incidents by their kind."""
    stops: dict[str, list[float]] = defaultdict(list)
    others: dict[str, list[float]] = defaultdict(list)
    for run in runs:
        if (span := run.span) is None:
            continue
        if not span.is_live and span.attempt.cause != "finished":
            stops[span.attempt.cause].append(clock(span.end))
        for incident in run.incidents:
            if incident.kind not in _ENDINGS and (time := incident.seconds) is not None:
                others[incident.kind].append(clock(min(time + span.attempt.clock_offset, span.end)))
    return dict([*stops.items(), *others.items()][:_MOST_ROWS])


def _draw_losses(axes: Any, spans: Sequence[Span], clock: _Clock) -> None:
    """Draws one line for all the steps that have lasted, and one for those that were redone."""
    lines: dict[str, list[tuple[float, float]]] = {"kept": [], "redone": []}
    idle, idle_since = [], 0.0
    for span in spans:
        attempt = span.attempt
        begin, length = attempt.began + attempt.losses_begin, attempt.losses_span
        points = [(clock(begin + length * at), loss) for at, loss in enumerate(attempt.losses) if loss is not None]
        if not points:
            continue
        cut = round(len(points) * len(span.kept) / (len(span.taken) or 1))
        gap = (math.nan, math.nan)
        lines["kept"] += [*points[:cut], gap]
        lines["redone"] += [*points[max(cut - 1, 0) :], gap] if cut < len(points) else []
        idle.append((idle_since, points[0][0] - idle_since))
        idle_since = points[-1][0]
    for name, colour, label in (("kept", _LOSS, "loss"), ("redone", _REDONE, "steps that were redone")):
        if lines[name]:
            axes.plot(*zip(*lines[name], strict=True), color=colour, linewidth=1, marker=".", ms=1.5, label=label)
    if losses := [loss for line in lines.values() for _, loss in line if not math.isnan(loss)]:
        full_height = axes.get_xaxis_transform()
        axes.broken_barh(idle, (0, 1), transform=full_height, color=_NO_STEPS, linewidth=0, label="no steps")
        axes.set_ylim(*_limits(losses))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    else:
        note = "No loss was recorded. That takes NonFiniteGuard or SpikeRollback."
        axes.text(0.5, 0.5, note, transform=axes.transAxes, ha="center")
        axes.set_yticks([])
    axes.set_ylabel("training loss")
    axes.tick_params(labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)


def _limits(losses: list[float]) -> tuple[float, float]:
    """A few far outliers leave the picture, since they would flatten the rest. The first loss is none."""
    ordered = sorted(losses)
    low, usual = ordered[0], ordered[len(ordered) * 95 // 100]
    high = max(min(ordered[-1], usual + 3 * (usual - low)), losses[0]) if usual > low else ordered[-1]
    margin = 0.05 * ((high - low) or abs(high) or 1)
    return low - margin, high + margin


def _draw_events(axes: Any, above: Any, events: dict[str, list[float]]) -> None:
    has_room = sum(len(places) for name, places in events.items() if name in _MARKS) <= _MOST_LINES
    for row, (name, places) in enumerate(events.items()):
        colour = _MARKS.get(name, "#202124")
        axes.plot(places, [row] * len(places), "|", color=colour, markersize=9, markeredgewidth=2 if has_room else 0.7)
        if name in _MARKS and has_room:
            above.vlines(places, 0, 1, transform=above.get_xaxis_transform(), color=colour, linewidth=0.8)
    labels = [f"{plain_text(name)[:_LONGEST_LABEL]} ({len(places):,})" for name, places in events.items()]
    axes.set_yticks(range(len(events)), labels)
    axes.set_ylim(max(len(events), 1) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_parts(axes: Any, report: Report) -> None:
    left = 0.0
    for part, words in PARTS.items():
        if (share := report.seconds[part] / (report.wall_seconds or 1)) >= 0.0005:
            axes.barh(0, share, left=left, color=_PART_COLOURS[part], label=f"{words} {share:.1%}")
            left += share
    axes.set_xlim(0, 1)
    axes.set_axis_off()
    if left:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=5, frameon=False, columnspacing=1.2)
