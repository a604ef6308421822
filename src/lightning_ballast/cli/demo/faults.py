"""What goes wrong in `ballast demo --faults`. It all happens on the last rank."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast.loops.lightning import adapter_for

FEWEST_STEPS = 200
"""The detector needs its warm-up before the first fault."""
_DAMAGE = 100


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
