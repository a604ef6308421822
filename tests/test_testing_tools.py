"""The public engines and workers."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ballast as lb
from lightning_ballast.testing import RankFailure, Workers, engine_trainer
from tests.support.models import Ramp
from tests.support.running import assert_close, fit, full_weights, on_engines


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


def total_and_process(value):
    total = torch.tensor(value + dist.get_rank())
    dist.all_reduce(total)
    return total.item(), os.getpid()


def waits_for_rank_one(what_it_does):
    if dist.get_rank() == 1:
        what_it_does()
    dist.barrier()


def run_a_trainer():
    fit("ddp", Ramp(1))


def naps():
    time.sleep(60)


def raises():
    raise KeyError("no such luck")


def crashes():
    ctypes.string_at(0)


def test_workers_are_reused():
    with Workers(2) as workers:
        first, second = workers.run(total_and_process, 1), workers.run(total_and_process, value=1)
    assert first == second
    assert [total for total, _ in first] == [3, 3]
    for _, process in first:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (naps, r"did not finish in 3 s.*rank 0 is stuck.*in barrier.*rank 1 is stuck.*in naps"),
        (raises, r"rank 0 is stuck.*in waits_for_rank_one.*rank 1 raised.*KeyError: 'no such luck'"),
        (crashes, r"rank 0 .*waits_for_rank_one.*rank 1 died with exit code -11.*in crashes"),
    ],
)
def test_a_failure_shows_each_ranks_stack_and_the_workers_recover(fault, report):
    with Workers(2) as workers:
        workers.run(run_a_trainer)  # which resets signal handlers, and imports what the short limit must not cover
        workers.timeout = 3
        with pytest.raises(RankFailure, match=f"(?s){report}"):
            workers.run(waits_for_rank_one, fault)
        workers.timeout = 60
        assert [total for total, _ in workers.run(total_and_process, 2)] == [5, 5]


def test_bad_requests_are_explained():
    with pytest.raises(lb.ConfigurationError, match="top level of a module"):
        Workers(2).run(lambda: None)
    with pytest.raises(lb.ConfigurationError, match=r"'zero3'; got 'zero4'"):
        engine_trainer("zero4")
