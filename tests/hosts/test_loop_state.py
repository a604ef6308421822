"""Each rank gets its own `Loop(state=...)` back."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_ballast as lb
from tests.support.looping import Job
from tests.support.plugin import on_ranks
from tests.support.running import from_all_ranks, on_engines, rank


class Value:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def save(folder, **state):
    with Job("ddp", [], state=state).loop as loop:
        loop.save(folder)


def load(engine, folder, **state):
    with Job(engine, [], state=state).loop as loop:
        loop.load(folder)


@on_engines("ddp")
def test_a_loader_and_a_generator_go_on_where_that_rank_was(engine, tmp_path):
    def loader():
        return StatefulDataLoader(TensorDataset(torch.arange(9)), batch_size=1)

    batches, noise = iter(first := loader()), torch.Generator().manual_seed(rank()).get_state()
    for _ in range(2 + 3 * rank()):
        next(batches)
    for _ in range(2):
        save(tmp_path, data=first, noise=Value(noise), shared=Value(7))
    assert rank() or len(list(tmp_path.glob("*-state/*"))) == 1  # Rank 0 removes the earlier save.
    state = {"data": loader(), "noise": Value(), "shared": Value()}
    load(engine, tmp_path, **state)
    assert from_all_ranks(int(next(iter(state["data"]))[0])) == [2, 5]
    assert torch.equal(state["noise"].value, noise) and state["shared"].value == 7


@on_engines("ddp")
def test_ranks_that_differ_only_in_the_middle_of_a_long_array_are_told_apart(engine, tmp_path):
    seen, loaded = SimpleNamespace(counts=torch.zeros(5000)), Value()
    seen.counts[2500 + rank()] = 1
    with torch.serialization.safe_globals([SimpleNamespace]):
        save(tmp_path, seen=Value(seen))
        load(engine, tmp_path, seen=loaded)
    assert torch.equal(loaded.value.counts, seen.counts)


def save_both_kinds(folder):
    save(folder, own=Value(rank()), shared=Value(torch.arange(3)))


def test_on_another_number_of_ranks_only_what_differed_is_refused(tmp_path):
    on_ranks(2, save_both_kinds, tmp_path)
    shared = Value()
    with pytest.raises(lb.CheckpointError, match=r"each of 2 ranks has its own values of `state\['own'\]`.*take that"):
        load("single", tmp_path, own=Value(), shared=shared)
    assert shared.value is None
    load("single", tmp_path, shared=shared)
    assert shared.value.tolist() == [0, 1, 2]


@on_engines("ddp")
def test_a_missing_file_of_one_rank_is_refused_on_all(engine, tmp_path):
    save_both_kinds(tmp_path)
    for file in tmp_path.glob("*-state/*") if rank() == 1 else ():
        file.unlink()
    with pytest.raises(lb.CheckpointError, match=r"rank-00001\.pt"):
        load(engine, tmp_path, own=Value())
