"""An ordinary job with faults to order. As a program, it takes a folder, a fault and the step of that."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_ballast as lb
from tests.callbacks.checkpoints.running import Crash, as_in_a_new_process
from tests.support.models import Block, Sharding
from tests.support.running import make_trainer, rank

SAMPLES, BATCH = 24, 2


class Samples(Dataset):
    """`fault` is called with each index that is loaded."""

    def __init__(self, fault=None):
        self.values, self.fault = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(1)), fault

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.fault is not None:
            self.fault(index)
        return index, self.values[index]


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Job(Sharding):
    """`fault` is called with the module and the batch's indices in each training step."""

    def __init__(self, fault=None, *, data_fault=None, dropout=0.0, **loading):
        super().__init__()
        self.net, self.fault, self.data_fault, self.dropout, self.loading = (
            network(),
            fault,
            data_fault,
            dropout,
            loading,
        )
        self.trained = []

    def loss(self, x):
        return (self.net(nn.functional.dropout(x, self.dropout, self.training)) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        if self.fault is not None:
            self.fault(self, batch[0].tolist())
        self.trained.append(batch[0].tolist())
        self.log("loss", loss := self.loss(batch[1]), on_epoch=True, batch_size=BATCH)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("score", self.loss(batch[1]), on_step=True, batch_size=BATCH)

    def test_step(self, batch, batch_idx):
        self.log("result", self.loss(batch[1]), batch_size=BATCH)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[1])

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(Samples(self.data_fault), batch_size=BATCH, **self.loading)

    def val_dataloader(self):
        return DataLoader(Samples(), batch_size=SAMPLES // 3)

    test_dataloader = predict_dataloader = val_dataloader


def start(job, callbacks, *, engine="single", ckpt_path=None, **options):
    """One start of a job."""
    as_in_a_new_process()
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    trainer = make_trainer(engine, callbacks, **{"enable_checkpointing": saves} | options)
    trainer.fit(job, ckpt_path=ckpt_path)
    return trainer


def plain_weights(*, skipped=(), accumulation=1, steps=None):
    """One epoch in order, in which the `skipped` steps move only the scheduler."""
    model, values = network(), Samples().values
    optimizer, scheduler = optimizer_and_scheduler(model)
    for step, batch in enumerate(values.split(BATCH * accumulation)[:steps]):
        optimizer.zero_grad()
        if step not in skipped:
            (model(batch) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return {f"net.{name}": value.detach() for name, value in model.named_parameters()}


def raising_on(*samples, on_rank=None):
    def fault(*seen):
        indices = seen[-1] if isinstance(seen[-1], list) else [seen[-1]]
        if set(samples) & set(indices) and on_rank in (None, rank()):
            raise Crash(f"It is one of {samples}")

    return fault


def raising_at(step):
    def fault(job, _):
        if job.global_step == step:
            raise Crash

    return fault


def _preempt_without_grace():
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGKILL)


FAULTS = {
    "none": lambda: None,
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "preemption": _preempt_without_grace,
    "hang": lambda: time.sleep(60),
}


class Faulty(Job):
    def training_step(self, batch, batch_idx):
        if self.global_step == int(sys.argv[3]):
            FAULTS[sys.argv[2]]()
        return super().training_step(batch, batch_idx)


if __name__ == "__main__":
    os.chdir(folder := Path(sys.argv[1]))
    others = [lb.Checkpoints("run", every_n_steps=4), *[lb.Watchdog(1)] * (sys.argv[2] == "hang")]
    options = {"max_epochs": 1, "log_every_n_steps": 1, "enable_progress_bar": False, "accelerator": "cpu"}
    if sys.argv[4:]:
        from tests.support.project import LeaveAtOnce

        options |= {"strategy": sys.argv[4], "devices": 2, "use_distributed_sampler": False}
        others.append(LeaveAtOnce())
    protection, job = lb.Protection("run"), Faulty()
    print("id", protection.run_id, file=sys.stderr)
    pl.Trainer(callbacks=[protection, *others], **options).fit(job)
    torch.save(job.state_dict(), "weights.pt")
