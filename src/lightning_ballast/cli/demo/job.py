"""What each rank of the demo runs."""

import logging
import signal
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from loguru import logger
from tqdm import tqdm
from typing_extensions import override

from lightning_ballast.callbacks.averaging.ema import EMA
from lightning_ballast.callbacks.clipping import GradientClip
from lightning_ballast.callbacks.preemption import Preemption
from lightning_ballast.callbacks.protection.protection import Protection
from lightning_ballast.callbacks.recovery.rollback import SpikeRollback
from lightning_ballast.callbacks.resume.exact import ExactResume
from lightning_ballast.cli.demo.faults import Faults
from lightning_ballast.cli.demo.model import DROPOUT, Block, ByteTransformer
from lightning_ballast.errors import Preempted
from lightning_ballast.rules import WarmupDecay
from lightning_ballast.testing import engine_trainer


@dataclass(frozen=True)
class Job:
    """The settings of one run."""

    engine: str
    accelerator: str
    text: bytes
    steps: int
    micro_batch: int
    folder: Path
    seed: int = 0
    dropout: float = DROPOUT
    faults: bool = False
    protected: bool = True
    title: str = "Training"


@dataclass(frozen=True)
class Result:
    """How one run has ended. `live` and `averaged` are validation perplexities."""

    clipped: float
    live: float
    averaged: float
    losses: list[float]
    """This rank's."""


def train(job: Job, *more: Callback) -> Result:
    """Trains to the end. A protected job goes on from wherever the run in its folder has come to."""
    torch.manual_seed(job.seed)
    ema, bar = EMA(WarmupDecay(0.98), after_fit="live"), _StepBar(job.steps, job.title)
    callbacks = [ema, GradientClip("adaptive"), scores := _Scoring(ema), bar, *more, *[Faults(job.steps)] * job.faults]
    if job.protected:
        # A rollback by the default interval would cost much of so short a run. And no SLURM job must be requeued.
        rollback = SpikeRollback(snapshot_every=min(max(job.steps // 20, 1), 100))
        callbacks += [Protection(job.folder), rollback, Preemption(requeue=False)]
    else:
        callbacks.append(ExactResume())  # It gives the same batches and the same dropout.
    trainer = engine_trainer(
        job.engine,
        units=[Block],
        accelerator=job.accelerator,
        callbacks=callbacks,
        max_steps=job.steps,
        default_root_dir=job.folder,
        timeout=300,
    )
    trainer.fit(ByteTransformer(job.text, job.micro_batch, job.dropout))
    clipped = float(trainer.callback_metrics["grad_clip_fraction"])
    return Result(clipped, scores.live, scores.averaged, bar.losses)


def train_until_preempted(job: Job, step: int) -> None:
    """Trains until a signal stops the job with that many steps."""
    with suppress(Preempted):
        train(job, _Sigterm(step - 1))


def keep_quiet() -> None:
    """Silences the demo's own processes. The engines have much to say about a run this small."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    logger.disable("lightning_ballast")


class _StepBar(Callback):
    """One progress bar for the whole job. Lightning's own loses its total after a resume in mid-epoch."""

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


class _Scoring(Callback):
    """Measures the perplexity of the live weights and of the average when training ends."""

    live = averaged = float("nan")

    def __init__(self, ema: EMA) -> None:
        self._ema = ema

    @override
    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.live = pl_module.perplexity(trainer.strategy.model, trainer.strategy.root_device)
        with self._ema.averaged():
            self.averaged = pl_module.perplexity(trainer.strategy.model, trainer.strategy.root_device)


class _Sigterm(Callback):
    """Sends SIGTERM to the last rank alone, in the middle of a step."""

    def __init__(self, steps_before: int) -> None:
        self._steps_before = steps_before

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if (trainer.global_step, trainer.global_rank) == (self._steps_before, trainer.world_size - 1):
            signal.raise_signal(signal.SIGTERM)  # On Windows, `os.kill` would end the process at once.
