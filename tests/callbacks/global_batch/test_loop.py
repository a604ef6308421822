"""`GlobalBatch` in a loop with no Trainer."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ballast as lb
from tests.callbacks.global_batch.language import SGD, SIZE, Plain, loss_of, masked_mean, network, steps_of, texts
from tests.support.looping import LOOP_ENGINES, Job
from tests.support.running import assert_close, on_engines, weights_of


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, tokens):
        return self.net(tokens)


def train(loop, model, loader, epochs=2):
    seen = SimpleNamespace(batches={})
    for micro_batches in loop.batches(loader, epochs=epochs, accumulate="auto"):
        with loop.step():
            for batch in micro_batches:
                seen.batches.setdefault((loop.epoch, loop.global_step), []).extend(batch["id"].tolist())
                loop.backward(loss_of(model, batch, masked_mean))
    return seen


def by_tokens():
    return lb.GlobalBatch(SIZE, weight="causal_labels")


@on_engines(*LOOP_ENGINES)
def test_the_step_is_that_of_the_whole_global_batch(engine):
    for count, drop_last, others in (
        (29, False, []),
        (27, False, [lb.ExactResume(0)]),
        (35, True, [lb.ExactResume(0)]),
    ):
        job = Job(engine, [by_tokens(), lb.GradientClip(0.7), *others], model=Wrapped(), optimizer="sgd")
        for group in job.optimizer.param_groups:
            group.update(SGD)
        sampler = DistributedSampler(rows := texts(count, range(0, count, 2)), job.ranks, job.rank)
        with job.loop as loop:
            steps = steps_of(train(loop, job.model, DataLoader(rows, 2, sampler=sampler, drop_last=drop_last)))
        assert list(map(len, steps)) == [12, 12, *[count - 24] * (not drop_last)] * 2
        assert_close(weights_of(job.inner, job.model), (plain := Plain(rows, steps, max_norm=0.7)).weights)
        assert loop.metrics["global_batch/loss"].item() == pytest.approx(plain.losses[-1], abs=1e-5)


def test_several_optimizers_and_a_resume_with_another_batch_size(tmp_path):
    rows, seen = texts(29, range(0, 29, 2)), []
    for batch_size, max_steps in ((2, 2), (6, 6)):
        model = Wrapped()
        optimizers = [torch.optim.SGD(part.parameters(), **SGD) for part in (model.net[:2], model.net[2:])]
        callbacks = [by_tokens(), lb.GradientClip(0.7, joint=True), lb.ExactResume(0), lb.Checkpoints(tmp_path)]
        with lb.Loop(model, optimizers, callbacks, max_steps=max_steps, log_folder=tmp_path) as loop:
            seen.append(train(loop, model, DataLoader(rows, batch_size, shuffle=True)))
    steps = steps_of(*seen)
    assert list(map(len, steps)) == [12, 12, 5] * 2
    assert_close(weights_of(model, model), Plain(rows, steps, max_norm=0.7).weights)


@pytest.mark.parametrize(
    ("callbacks", "accumulate", "words"),
    [
        ([by_tokens()], 6, 'pass `accumulate="auto"`; got 6'),
        ([by_tokens()], None, 'pass `accumulate="auto"`; got None'),
        ([], "auto", "needs `lb.GlobalBatch`"),
        ([by_tokens()], "auto", "cannot tell which batch this loss belongs to"),
    ],
)
def test_batches_that_the_loop_cannot_follow_are_refused(callbacks, accumulate, words, tmp_path):
    def fetch_all_first(loop):
        for micro_batches in loop.batches(DataLoader(texts(24), 2), epochs=1, accumulate=accumulate):
            with loop.step():
                for batch in list(micro_batches):
                    loop.backward(loss_of(model, batch, masked_mean))

    model = Wrapped()
    loop = lb.Loop(model, torch.optim.SGD(model.parameters()), callbacks, log_folder=tmp_path)
    with pytest.raises(lb.ConfigurationError, match=words), loop:
        fetch_all_first(loop)
    assert_close(weights_of(model, model), Plain([], []).weights, 0)
