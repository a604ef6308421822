"""What goes wrong on the last rank in `ballast demo --faults`, and the picture that shows it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast.cli import figures
from lightning_ballast.hosts.lightning import adapter_for

FEWEST_STEPS = 200
"""The detector needs its warm-up before the first fault."""
_DAMAGE = 100
_COLOURS = {"clean": "#9aa0a6", "unprotected": "#d55e00", "protected": "#0072b2"}


def corruption_step(steps: int) -> int:
    return steps * 12 // 25


def nan_steps(steps: int) -> list[int]:
    return [steps * 3 // 4, steps * 3 // 4 + 1, steps * 7 // 8]


class Faults(Callback):
    """Blows up some weights, as a memory fault would, which no skipping can heal. Later, some batches give NaN."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._poisoned = self._has_corrupted = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.get_submodule("embed").register_forward_hook(self._poison)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        is_faulty = trainer.global_rank == trainer.world_size - 1
        self._poisoned = is_faulty and trainer.global_step in nan_steps(self._steps)
        if trainer.global_step == corruption_step(self._steps) and not self._has_corrupted:
            self._has_corrupted = True
            adapter = adapter_for(trainer)
            with adapter.edit_weights():
                for name, shard in adapter.weights.items():
                    if is_faulty and ".mlp." in name:
                        shard.read().data.mul_(-_DAMAGE)

    def _poison(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        return output * math.nan if self._poisoned and module.training else output


def draw(path: Path, losses: Mapping[str, Sequence[float]], validation: Mapping[str, float]) -> None:
    """Draws the loss curve of each run, with the faults marked."""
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
