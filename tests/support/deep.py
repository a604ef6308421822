"""A deep model with dropout and metrics, in which a fault can be planted. Nothing here uses Ballast."""

import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.support.models import Block, Sharding

PASSING = set()
"""The batches whose passing fault has struck. Like a flipped bit, it is no part of the model."""


def seed(number):
    for seed_library in (torch.manual_seed, np.random.seed, random.seed):
        seed_library(number)


class Plantable(Block):
    fault = None

    def forward(self, x):
        x = super().forward(x)
        if self.fault in ("forward", "passing"):
            x = x * math.nan
        if self.fault == "backward":
            x = x + (x * 0).sqrt()
        if self.fault == "steep":
            x = 1e5 * x - (1e5 * x - x).detach()
        return x


class Meter:
    def __init__(self):
        self.calls = 0


class Deep(Sharding):
    """`faults` maps a batch's number to what goes wrong on the last rank. Most of it happens in the block `culprit`."""

    def __init__(self, batches=4, faults=None, depth=4, culprit=2, bad_rows=(), reentrant=None, rows_a_batch=4):
        super().__init__(batches)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.blocks = nn.ModuleList(Plantable() for _ in range(depth))
        self.norm, self.mean_loss, self.meter = nn.BatchNorm1d(5, affine=False), MeanMetric("ignore"), Meter()
        self.faults, self.culprit, self.bad_rows, self.reentrant = faults or {}, culprit, bad_rows, reentrant
        self.generator, self.losses, self.rows_a_batch = torch.Generator().manual_seed(1), [], rows_a_batch
        self.faulty_rank = None
        PASSING.clear()

    def train_dataloader(self):
        shares = (self.trainer.distributed_sampler_kwargs or {"num_replicas": 1})["num_replicas"]
        shares = shares if self.trainer._accelerator_connector.use_distributed_sampler else 1
        rows = torch.randn(self.batches * self.rows_a_batch * shares, 5, generator=torch.Generator().manual_seed(2))
        rows[list(self.bad_rows)] = math.nan
        return DataLoader([{"x": x, "row": row} for row, x in enumerate(rows)], self.rows_a_batch, shuffle=True)

    def val_dataloader(self):
        return []

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.norm(x) + x

    def planted(self):
        last = self.trainer.world_size - 1 if self.faulty_rank is None else self.faulty_rank
        fault = self.faults.get(self.batch_number) if self.trainer.global_rank == last else None
        if fault == "passing" and self.batch_number in PASSING:
            return None
        PASSING.add(self.batch_number)
        return fault

    def loss(self, batch):
        culprit = self.blocks[self.culprit]
        fault = getattr(culprit, "module", culprit).fault = self.planted()
        x = batch.pop("x").add_(0.1 * (torch.rand((), generator=self.generator) + np.random.rand() + random.random()))
        x = F.dropout(x, 0.2).requires_grad_(bool(self.reentrant))
        loss = self(x).float().square().mean() * {"loss": math.nan, "spike": 1e4}.get(fault, 1)
        self.meter.calls += 1
        self.losses.append(loss.item())
        self.mean_loss.update(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
