"""One progress bar for the whole job. Lightning's own loses its total after a resume in mid-epoch."""

import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm
from typing_extensions import override


class StepBar(Callback):
    def __init__(self, steps: int, title: str = "Training") -> None:
        self._steps, self._title = steps, title
        self.losses: list[float] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._loss = trainer.global_step, 0.0
        self._bar = tqdm(
            desc=self._title,
            total=self._steps,
            initial=trainer.global_step,
            unit="step",
            file=sys.stdout,
            mininterval=0.2 if sys.stdout.isatty() else 5,
            disable=not trainer.is_global_zero,
        )

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loss += float(outputs["loss"])  # Lightning has divided it by the number of micro-batches.
        if trainer.global_step > self._step:
            self.losses.append(self._loss)
            self._bar.set_postfix_str(f"loss {self._loss:.3f}", refresh=False)
            self._bar.update()
            self._step, self._loss = trainer.global_step, 0.0

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
