"""Draws the loss and the gradient norm around each incident."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_ballast import names
from lightning_ballast.cli import figures
from lightning_ballast.cli.incidents.history import Incident, LoggedRun, Point
from lightning_ballast.cli.printing import plain_text
from lightning_ballast.core.incidents import STEPS_AROUND
from lightning_ballast.errors import StorageError

_MOST_ROWS, _LONGEST_TITLE = 20, 110
_CURVE, _MARK, _LOST = "#0072b2", "#d55e00", "#e8eaed"


@dataclass
class _Episode:
    """Incidents that lie so close together that they share a row."""

    run: LoggedRun
    incidents: list[Incident]

    def points(self) -> list[Point]:
        """An incident of an older release has no curve, but may have its own values."""
        first, last = self.incidents[0], self.incidents[-1]
        optimizer = first.fields.get("optimizer", 0)
        near = range(first.step - STEPS_AROUND, last.step + STEPS_AROUND + 1)
        own = ((each.step, each.number("loss"), each.number("grad_norm")) for each in self.incidents)
        points = {step: Point(step, 0, loss, norm) for step, loss, norm in own if loss is not None and norm is not None}
        points |= {
            point.step: point for point in self.run.points if point.optimizer == optimizer and point.step in near
        }
        return sorted(points.values())

    def title(self) -> str:
        first, last = self.incidents[0].step, self.incidents[-1].step
        parts = [f"Step {first}" if first == last else f"Steps {first} to {last}"]
        for label, values in (
            ("", [each.kind for each in self.incidents]),
            ("rank ", [str(rank) for each in self.incidents for rank in each.ranks]),
            ("", [each.module for each in self.incidents if each.module]),
        ):
            if values:
                parts.append(label + names.listed(dict.fromkeys(values), 3))
        text = plain_text("  |  ".join(parts))
        return text if len(text) <= _LONGEST_TITLE else f"{text[: _LONGEST_TITLE - 3]}..."


def draw(path: Path, runs: Sequence[LoggedRun]) -> str:
    """Returns a line that says what it has drawn."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (episodes := [episode for run in runs for episode in _episodes(run)]):
        raise StorageError("None of these incidents is a skip, a spike or a rollback, so there is nothing to draw.")
    shown = episodes[-_MOST_ROWS:]
    # The titles hold names from the user's model, which must not be read as TeX.
    with rc_context({"text.usetex": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10, 2.5 * len(shown) + 0.3), dpi=110, layout="constrained")
        for row, episode in zip(figure.subfigures(len(shown), squeeze=False)[:, 0], shown, strict=True):
            row.suptitle(episode.title(), x=0.01, ha="left", fontweight="bold", parse_math=False)
            points = episode.points()
            for axes, quantity, label in zip(
                row.subplots(1, 2), ("loss", "norm"), ("loss", "gradient norm"), strict=True
            ):
                _draw_curve(axes, {point.step: getattr(point, quantity) for point in points}, episode.incidents)
                axes.set(xlabel="step", ylabel=label)
        figure.supxlabel("Red: a withheld step, with a cross if it was not finite. Grey: the steps lost.", fontsize=9)
        figures.save(figure, path)
    limit = f", for the last {_MOST_ROWS} of {len(episodes)} groups of incidents" * (len(episodes) > _MOST_ROWS)
    return plain_text(f"The plot is in {path}{limit}.")


def _episodes(run: LoggedRun) -> Iterator[_Episode]:
    close: list[Incident] = []
    for incident in (each for each in run.incidents if each.lost_steps and each.kind != "overflow"):
        if close and (
            incident.step - close[-1].step > STEPS_AROUND or incident.step - close[0].step > 5 * STEPS_AROUND
        ):
            yield _Episode(run, close)
            close = []
        close.append(incident)
    if close:
        yield _Episode(run, close)


def _draw_curve(axes: Any, values: dict[int, float], incidents: list[Incident]) -> None:
    from matplotlib.ticker import MaxNLocator

    finite = {step: value for step, value in values.items() if math.isfinite(value)}
    axes.plot(list(values), [finite.get(step, math.nan) for step in values], color=_CURVE, marker=".", markersize=3)
    for incident in incidents:
        axes.axvspan(incident.lost_steps.start - 0.5, incident.step + 0.5, color=_LOST, linewidth=0, zorder=0)
        if incident.step in finite:
            axes.plot(incident.step, finite[incident.step], "o", color=_MARK, markersize=4)
        elif incident.step in values:
            axes.plot(incident.step, 1, "x", color=_MARK, transform=axes.get_xaxis_transform(), clip_on=False)
    if not values:
        axes.text(0.5, 0.5, "no values were kept", transform=axes.transAxes, ha="center")
        axes.set_yticks([])
    if finite and 0 < 20 * min(finite.values()) < max(finite.values()):
        axes.set_yscale("log")
    steps = [*values, incidents[0].step - 2, incidents[-1].step + 2]
    axes.set_xlim(min(steps) - 0.5, max(steps) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
