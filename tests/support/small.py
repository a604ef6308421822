"""An ordinary small model with ordinary loaders, which runs on any device."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.releases import DEVICE
from tests.support.running import make_trainer


def block(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1))


class Small(LightningModule):
    """`faults` maps a batch's index to a factor on its loss. `parts` are functions that make further submodules."""

    def __init__(self, faults=(), dropout=0.0, fused=None, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.faults, self.fused = block(dropout), dict(faults), fused
        self.validation_losses = []
        for name, make in parts.items():
            setattr(self, name, make())

    def loss(self, x, y):
        return (self.net(x) - y).square().mean()

    def training_step(self, batch, index):
        return self.loss(*batch) * self.faults.get(index, 1)

    def validation_step(self, batch, _):
        self.validation_losses.append(self.loss(*batch).item())

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01, fused=self.fused)


def data(batches=12, **options):
    x = torch.randn(8 * batches, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, **options)


def fit(model, callbacks=(), *, engine="single", device=DEVICE, loader=None, ckpt_path=None, **options):
    saves = any(isinstance(each, Checkpoint) for each in callbacks)
    trainer = make_trainer(engine, callbacks, accelerator=device, enable_checkpointing=saves, **options)
    trainer.fit(model, loader or data(), data(2), ckpt_path=ckpt_path)
    assert trainer.strategy.root_device.type == device
    return trainer


def saving_every(steps, folder):
    """The files are named as "5.ckpt"."""
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=steps, save_top_k=-1, auto_insert_metric_name=False)


def state_of(model):
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
