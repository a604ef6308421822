"""Workers that deliver out of order, and those of a stream, which may outlive a pass but not their rank."""

import multiprocessing
import os
import random
import signal
from functools import partial

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import lightning_ballast as lb
from tests.callbacks.resume import sources
from tests.callbacks.resume.reading import (
    assert_like_stock,
    assert_resumes_exactly,
    assert_starts_again,
    read,
    resume,
    rows_by_epoch,
    saving_after,
)
from tests.support.running import at, on_engines, rank
from tests.support.shuffled import stateful

FORK = multiprocessing.get_context("fork")


class Stalling(sources.Table):
    """Each rank's first batch is not ready until the gate is open."""

    def __init__(self, rows, gate):
        super().__init__(rows)
        self.gate, self.rank = gate, rank()

    def __getitem__(self, index):
        assert index != 2 * self.rank or self.gate.wait(20)
        return super().__getitem__(index)


def unordered(gate, module, size=2):
    rows, trainer = Stalling(range(25), gate), module.trainer
    sampler = torch.utils.data.DistributedSampler(rows, trainer.world_size, trainer.global_rank, shuffle=False)
    return DataLoader(rows, size, sampler=sampler, num_workers=2, in_order=False, multiprocessing_context=FORK)


def overtaken(engine, folder):
    """A run in which three batches overtake the first, and how to make its loader again."""
    gate = FORK.Event()
    opener = at("on_train_batch_end", lambda _, module: len(module.seen) == 3 and gate.set())
    make = partial(unordered, gate)
    return read(engine, make, lb.ExactResume(), saving_after([2, 5], folder), opener, max_epochs=1), make


@on_engines("single", "ddp")
def test_batches_overtake_one_another_and_a_resume_has_each_of_the_others_once(engine, tmp_path):
    whole, make = overtaken(engine, tmp_path)
    assert 2 * rank() not in [row for batch in whole.seen[:3] for row in batch.rows]
    assert_like_stock(whole, read(engine, make, max_epochs=1), has_the_same_rows=engine == "single")
    for stop in (2, 5):
        model, restarts = resume(engine, make, tmp_path, stop, max_epochs=1)
        assert (sorted(model.seen), restarts, model.messages) == (sorted(whole.seen[stop:]), [], [])


def test_with_other_batches_that_epoch_starts_again(tmp_path):
    whole, make = overtaken("single", tmp_path)
    assert "in_order=True" in assert_starts_again("single", partial(make, size=3), whole, tmp_path, 2, max_epochs=1)


class Remembering(sources.CountingStream):
    """Its workers count the passes, and pick their shares from a shuffle that a generator of its own has drawn."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.generator = random.Random(1)

    def order(self):
        return self.generator.sample(super().order(), self.count)

    def __iter__(self):
        return (sources.noisy(float(row)) | {"noise": self.generator.random()} for row in self.own_rows())


def with_noise(samples):
    return default_collate([each | {"noise": each["noise"] + sources.noisy(0)["noise"]} for each in samples])


@pytest.mark.parametrize(
    ("loader", "stream", "stops"),
    [
        (DataLoader, Remembering, (6, 15)),
        pytest.param(stateful, sources.Continuing, (3, 6, 15), marks=pytest.mark.exhaustive),
    ],
    ids=["torch", "torchdata"],
)
def test_a_streams_persistent_workers_go_on_exactly_in_a_later_epoch(loader, stream, stops, tmp_path):
    def make(_):
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": FORK}
        return loader(stream(12, 0, 1), 2, collate_fn=with_noise, **options)

    whole = read("single", make, lb.ExactResume(), saving_after(stops, tmp_path), max_epochs=3)
    assert list(rows_by_epoch(whole.seen).values()) == [dict.fromkeys(range(12), 1)] * 3
    assert len({each for batch in whole.seen for each in batch.noise}) == 36
    assert (whole.trainer.train_dataloader.worker_init_fn, whole.trainer.train_dataloader.generator) == (None, None)
    assert not whole.messages
    for stop in stops:
        assert_resumes_exactly("single", make, whole, tmp_path, stop, max_epochs=3)


def pid_of_the_worker(_):
    return {"row": os.getpid()}


def killed_in_its_first_step(report):
    def die(_, module):
        report.send(module.seen[0].rows[0])
        report.recv()
        os.kill(os.getpid(), signal.SIGKILL)

    options = {"num_workers": 1, "collate_fn": pid_of_the_worker, "multiprocessing_context": "forkserver"}
    loader = DataLoader(sources.Stream(100, 0, 1), **options)
    read("single", lambda _: loader, lb.ExactResume(), at("on_train_batch_end", die))


@pytest.mark.slow
def test_a_streams_worker_from_a_fork_server_ends_when_its_rank_is_killed():
    ours, theirs = multiprocessing.Pipe()
    killed = multiprocessing.get_context("spawn").Process(target=killed_in_its_first_step, args=(theirs,))
    killed.start()
    theirs.close()
    worker = psutil.Process(ours.recv())
    ours.send(None)
    killed.join()
    _, alive = psutil.wait_procs([worker], timeout=20)
    for each in alive:
        each.kill()
    assert (killed.exitcode, alive) == (-signal.SIGKILL, [])
