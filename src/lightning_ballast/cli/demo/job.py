"""What each rank of the demo runs."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics.text import Perplexity
from typing_extensions import override

from lightning_ballast.callbacks.averaging.ema import EMA
from lightning_ballast.callbacks.clipping.clip import GradientClip
from lightning_ballast.callbacks.recovery.guard import NonFiniteGuard
from lightning_ballast.callbacks.recovery.rollback import SpikeRollback
from lightning_ballast.cli.demo.faults import Faults
from lightning_ballast.cli.demo.model import Block, ByteTransformer
from lightning_ballast.cli.demo.progress import StepBar
from lightning_ballast.rules import WarmupDecay
from lightning_ballast.testing import engine_trainer


@dataclass(frozen=True)
class Job:
    engine: str
    accelerator: str
    text: bytes
    steps: int
    folder: Path
    seed: int = 0
    faults: bool = False
    protected: bool = True
    title: str = "Training"


@dataclass(frozen=True)
class Result:
    checkpoint: str
    clipped: float
    live: float
    averaged: float
    skips: int
    rollbacks: int
    losses: list[float]
    """This rank's."""


class _LivePerplexity(Callback):
    """Validation sees the average, so the live weights are scored here, once it is over."""

    value = float("nan")

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        device, metric = trainer.strategy.root_device, Perplexity()
        model: Any = trainer.strategy.model
        metric.to(device)
        with torch.no_grad():
            for batch in pl_module.val_dataloader():
                metric.update(model(batch[:, :-1].to(device)), batch[:, 1:].to(device))
        self.value = float(metric.compute())


def train(job: Job, stop_at: int, resume_from: str | None = None) -> Result:
    # The engines have much to say about a run this small.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(job.seed)
    model = ByteTransformer(job.text, job.steps, job.seed)
    saver, live = ModelCheckpoint(job.folder, every_n_train_steps=stop_at), _LivePerplexity()
    bar = StepBar(job.steps, job.title)
    # The default interval would cost a large part of so short a run.
    guard, rollback = NonFiniteGuard(), SpikeRollback(snapshot_every=min(max(job.steps // 20, 1), 100))
    callbacks: list[Callback] = [EMA(WarmupDecay(0.98)), GradientClip("adaptive"), saver, live, bar]
    callbacks += [guard, rollback] * job.protected + [Faults(job.steps)] * job.faults
    trainer = engine_trainer(
        job.engine,
        units=[Block],
        accelerator=job.accelerator,
        callbacks=callbacks,
        max_steps=stop_at,
        val_check_interval=stop_at,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_checkpointing=True,
        default_root_dir=job.folder,
        timeout=300,
    )
    trainer.fit(model, ckpt_path=resume_from)
    clipped, averaged = (float(trainer.callback_metrics[name]) for name in ("grad_clip_fraction", "perplexity"))
    return Result(
        saver.best_model_path, clipped, live.value, averaged, guard.num_skipped, rollback.num_rollbacks, bar.losses
    )
