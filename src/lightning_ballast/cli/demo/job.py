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

from lightning_ballast.callbacks.ema import EMA
from lightning_ballast.callbacks.gradient_clip import GradientClip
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


@dataclass(frozen=True)
class Result:
    checkpoint: str
    clipped: float
    live: float
    averaged: float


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
    torch.manual_seed(0)
    model = ByteTransformer(job.text, job.steps)
    saver, live = ModelCheckpoint(job.folder, every_n_train_steps=stop_at), _LivePerplexity()
    trainer = engine_trainer(
        job.engine,
        units=[Block],
        accelerator=job.accelerator,
        callbacks=[
            EMA(WarmupDecay(0.98)),
            GradientClip("adaptive"),
            saver,
            live,
            StepBar(job.steps),
        ],
        max_steps=stop_at,
        val_check_interval=stop_at,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_checkpointing=True,
        timeout=300,
    )
    trainer.fit(model, ckpt_path=resume_from)
    metrics = trainer.callback_metrics
    return Result(saver.best_model_path, float(metrics["grad_clip_fraction"]), live.value, float(metrics["perplexity"]))
