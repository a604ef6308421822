"""A small project with all the callbacks on. As a script, it trains under `ddp_spawn`."""

import atexit
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_ballast as lb

EXPECTED = [torch.tensor(3.0625)]
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Project:
    """Once its input is scaled, the weight grows by 1 in each of four good batches. The fifth gives NaN."""

    def __init__(self):
        super().__init__()
        self.body, self.late = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.body.weight)
        self.validated = []

    def forward(self, x):
        return {"y": self.body(x) + 0 * self.late(x)}

    def training_step(self, batch, batch_idx):
        output = self(batch["x"])
        return -(output["y"] + output["body"]).sum() / 2

    def validation_step(self, batch, batch_idx):
        self.validated.append(self(batch["x"])["y"].view(()))
        self.log("weight", self.validated[-1], batch_size=1)

    def train_dataloader(self):
        return DataLoader([{"x": torch.tensor([x])} for x in (4.0, 4.0, 4.0, 4.0, torch.nan)])

    def val_dataloader(self):
        return DataLoader([{"x": torch.tensor([4.0])}])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class ProjectModule(Project, pl.LightningModule):
    pass


def all_callbacks():
    return [
        lb.EMA(0.5),
        lb.GradientClip(10),
        lb.LayerFreezer({"late": 2}),
        lb.UnusedParameters(action="raise"),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(),
        lb.StepTimer(),
        lb.EmbeddingCache(["body"]),
        lb.InputNormalizer({"x": 4.0}),
    ]


class LeaveAtOnce(pl.Callback):
    """After a good run alone: gloo sometimes aborts in the interpreter's orderly exit."""

    def teardown(self, trainer, module, stage):
        atexit.register(os._exit, 0)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    saver = pl.callbacks.ModelCheckpoint(folder, "last")
    options = QUIET | {"enable_checkpointing": True, "default_root_dir": folder}
    callbacks = [*all_callbacks(), saver, LeaveAtOnce()]
    pl.Trainer(strategy="ddp_spawn", devices=2, callbacks=callbacks, **options).fit(ProjectModule())
