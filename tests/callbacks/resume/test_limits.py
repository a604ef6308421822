"""What cannot be exact is refused or reported by name, and what is saved loads with no pickled code."""

import random

import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.callbacks.resume.running import checkpoints, run, saving
from tests.support.running import (
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    logged_messages,
    on_engines,
)
from tests.support.shuffled import LOADERS, STREAMS, Job, Reshuffling, Rows


def test_a_step_that_fetches_its_own_batches_is_refused():
    class Fetching(Job):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(lb.UnsupportedError, match="`dataloader_iter`"):
        run("single", Fetching())


def test_a_sampler_that_cannot_repeat_its_order_is_named(tmp_path):
    def unseeded(size, *_):
        sampler = Reshuffling()
        sampler.generator = random.SystemRandom()
        return DataLoader(Rows(), size, sampler=sampler)

    run("single", Job(unseeded), [saving(tmp_path, "on_train_batch_end")], max_steps=1)
    with logged_messages() as messages:
        run("single", Job(unseeded), [], checkpoints(tmp_path)[0], max_epochs=1)
    assert ["(Reshuffling) does not give the batches" in message for message in messages] == [True]


@pytest.mark.parametrize("name", ["shuffled", "torchdata-stream-with-workers", "hugging-face"])
def test_the_checkpoint_loads_with_weights_only(name, tmp_path):
    run("single", Job((LOADERS | STREAMS)[name]), [saving(tmp_path, "on_train_batch_end")], max_steps=1)
    saved = torch.load(checkpoints(tmp_path)[0], weights_only=True)["callbacks"]["ballast.ExactResume"]["resume"]
    assert (saved["seed"], saved["ranks"][0]["progress"]["batches"], saved["ranks"][0]["buffers"]) == (3, 1, {})


def test_the_seed_comes_from_the_checkpoint_the_argument_or_lightning(tmp_path, monkeypatch):
    def first_rows(seed=None, **options):
        job = Job()
        job.setup = lambda stage: seed_everything(7, verbose=False)
        return run("single", job, resume=lb.ExactResume(seed), max_steps=2, **options).model.history[-1]["rows"]

    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    assert first_rows(callbacks=[saving(tmp_path, "on_train_batch_end")]) == first_rows(7) != first_rows(8)
    with logged_messages() as messages:
        assert first_rows(8, ckpt_path=checkpoints(tmp_path)[0]) == first_rows(7)
    assert messages == ["The run goes on with its checkpoint's seed 7, and not with 8."]


@on_engines("ddp")
def test_an_optimizer_that_draws_random_numbers_keeps_the_replicas_equal(engine):
    class Noisy(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.01)

    model = Job()
    model.configure_optimizers = lambda: Noisy(model.parameters(), 0.01)
    gain = run(engine, model, max_epochs=1).weights["blocks.0.gain"]
    assert model.all_gather(gain).unique().numel() == 1


@on_engines("ddp", "fsdp2", "zero3")
def test_an_ordinary_step_gets_no_collective(engine):
    def collectives_in_a_step(*callbacks):
        counts = []
        count = at("on_train_batch_start", lambda *_: counts.append(collectives_so_far()))
        fit(engine, Job(), [*callbacks, count], use_distributed_sampler=True)
        return counts[4] - counts[3]

    assert collectives_in_a_step(lb.ExactResume()) == collectives_in_a_step() + collectives_added_to_a_step()
