"""The loss curves of `ballast demo --faults`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_ballast.cli import figures
from lightning_ballast.cli.demo.faults import corruption_step, nan_steps

_COLOURS = {"clean": "#9aa0a6", "unprotected": "#d55e00", "protected": "#0072b2"}


def draw(path: Path, losses: Mapping[str, Sequence[float]], validation: Mapping[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, curve in losses.items():
        label = f"{name}: validation loss {validation[name]:.3f}"
        axes.plot(curve, color=_COLOURS[name], linewidth=2.5 if name == "clean" else 1, label=label)
    steps, top = len(losses["clean"]), max(loss for curve in losses.values() for loss in curve if math.isfinite(loss))
    for step in (corruption_step(steps), *nan_steps(steps)):
        axes.axvline(step, color="black", linewidth=0.6, linestyle=":", zorder=0)
    for step, text in ((corruption_step(steps), "weights corrupted"), (nan_steps(steps)[0], "NaN batches")):
        axes.text(step, top * 1.05, f" {text}\n on one rank", va="top", fontsize=9)
    axes.set(xlabel="step", ylabel="training loss", xlim=(0, steps), ylim=(None, top * 1.07))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(0.03, 1), frameon=False)
    figures.save(figure, path)
