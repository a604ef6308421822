"""Collectives go to the card on which the model computes, whatever the backend is called."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, fully_shard

import lightning_ballast as lb
from lightning_ballast.testing import Workers
from tests.support import small, standin
from tests.support.devices import on_devices
from tests.support.running import make_trainer, on_engines, rank


def with_ddp(model, card):
    return torch.nn.parallel.DistributedDataParallel(model.to(card), [card])


def with_offloaded_fsdp1(model, card):
    torch.cuda.set_device(card)  # FSDP itself uses the current card.
    return FullyShardedDataParallel(model, cpu_offload=CPUOffload(True), device_id=card, use_orig_params=True)


def with_offloaded_fsdp2(model, card):
    torch.cuda.set_device(card)
    return fully_shard(model, offload_policy=CPUOffloadPolicy())


def train_and_save(backend, wrap, folder):
    """Returns the cards that this rank has used. It begins with none, and with a process group of its own choice."""
    dist.destroy_process_group()
    own = int(os.environ["RANK"])
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=2, rank=own)
    card = torch.device("cuda", own)
    model, guard = wrap(torch.nn.Linear(4, 2), card), lb.NonFiniteGuard()
    callbacks = [guard, lb.EMA(0.5, device="cpu"), lb.SpikeRollback()]
    with lb.Loop(model, torch.optim.SGD(model.parameters(), 0.01), callbacks, log_folder=folder) as loop:
        for factor in (1, torch.nan if own else 1, 1):
            with loop.step():
                loop.backward(model(torch.ones(4, device=card)).sum() * factor)
        loop.save(folder / "saved")
        loop.load(folder / "saved")
    assert guard.num_skipped == 1
    return standin.contexts()


@on_devices("cuda")
@pytest.mark.parametrize(
    ("backend", "wrap"),
    [
        ("nccl", with_ddp),
        (None, with_offloaded_fsdp2),
        ("cuda:nccl", with_offloaded_fsdp2),
        ("nccl", with_offloaded_fsdp1),
    ],
)
def test_a_loop_uses_its_own_card_alone(backend, wrap, tmp_path):
    with Workers(2) as workers:
        assert workers.run(train_and_save, backend, wrap, tmp_path) == [[0], [1]]


@on_devices("cuda")
@on_engines("tp")
def test_tensor_parallelism_takes_an_optimizer_with_its_defaults(engine):
    small.fit(split := small.Small(), engine=engine)
    assert any(type(weight).__name__ == "DTensor" for weight in split.parameters())
    whole = small.Small()
    optimizer = whole.configure_optimizers()
    for batch in small.data():
        optimizer.zero_grad()
        whole.loss(*batch).backward()
        optimizer.step()
    assert split.validation_losses == pytest.approx([whole.eval().loss(*b).item() for b in small.data(2)], rel=1e-4)


@on_devices("cuda")
@on_engines("zero3")
def test_zero3_evaluates_after_fit(engine):
    model, trainer = small.Small(), make_trainer(engine, [lb.EMA(0.5)])
    trainer.fit(model, small.data(4), small.data(2))
    trainer.validate(model, small.data(2), verbose=False)
    assert model.validation_losses[2:] == pytest.approx(model.validation_losses[:2])
    assert standin.contexts() == [rank()]
