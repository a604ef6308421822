"""`engine_trainer` runs a module that knows nothing of the engines."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ballast.testing import engine_trainer
from tests.support.running import assert_close, full_weights, on_engines


class Ordinary(LightningModule):
    """Knows nothing of sharding, and its steps never call `forward`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def training_step(self, batch, batch_idx):
        return (self.layers(batch[0]) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@on_engines()
def test_an_ordinary_module_runs_on_every_engine(engine):
    expected, data = Ordinary(), torch.randn(8, 3)
    optimizer = expected.configure_optimizers()
    for _ in range(2):
        optimizer.zero_grad()
        expected.training_step([data], 0).backward()
        optimizer.step()

    model, trainer = Ordinary(), engine_trainer(engine, max_epochs=2)
    trainer.fit(model, DataLoader(TensorDataset(data), batch_size=8, num_workers=engine == "ddp"))
    first = next(model.parameters())
    is_sharded = (first.to_local() if hasattr(first, "to_local") else first).shape != (5, 3)
    assert is_sharded == (engine in ("fsdp1", "fsdp2", "tp", "zero3")) or hasattr(first, "ds_id")
    assert_close(full_weights(trainer), dict(expected.named_parameters()), 1e-6)
