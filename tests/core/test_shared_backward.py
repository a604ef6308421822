"""Optimizers that step on one backward share a verdict, and with `joint=True` a norm."""

import math

import pytest
import torch
from torch.nn import functional as F

import lightning_ballast as lb
from tests.support.regression import Momentum, PlainRun, Regression, adamw, batch
from tests.support.running import Metrics, assert_close, fit, full_weights, on_engines


def by_layer(parameters):
    return [Momentum(parameters[:2]), adamw(parameters[2:])]


class Both:
    def __init__(self, parameters):
        self.optimizers = by_layer(parameters)

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class TwoOptimizers(Regression):
    """`faults` are factors on the gradient of the second optimizer's bias alone."""

    def __init__(self, faults=None, batches=8):
        super().__init__(optimizer=by_layer, batches=batches)
        self.automatic_optimization, self.gradient_faults = False, faults or {}

    def training_step(self, *_):
        self.manual_backward(self.loss())
        if (gradient := self.body.net[2].bias.grad) is not None:
            gradient.mul_(self.gradient_faults.get(self.batch_number, 1))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("bad", [0, 3])
@on_engines("single", "ddp", "fsdp2")
def test_a_nan_for_the_second_optimizer_stops_the_first_too(engine, bad):
    guard = lb.NonFiniteGuard()
    trainer = fit(engine, TwoOptimizers({bad: math.nan}), [guard])
    assert_close(full_weights(trainer), PlainRun(optimizer=Both).train(set(range(8)) - {bad}).weights)
    assert guard.num_skipped == 1


def test_so_does_a_spike():
    trainer = fit("single", TwoOptimizers({6: 1e4}), [lb.SpikeRollback(outliers=lb.rules.Outliers(warmup_steps=4))])
    assert_close(full_weights(trainer), PlainRun(optimizer=Both).train([0, 1, 2, 3, 4, 5, 7]).weights, 0)


def clipped_together(numbers):
    plain = PlainRun(optimizer=Both)
    return plain.train(numbers, lambda _: torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.05))


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_a_joint_norm_equals_one_clip_over_the_model(engine):
    metrics = Metrics()
    callbacks = [lb.GradientClip(0.05, joint=True), lb.NonFiniteGuard()]
    trainer = fit(engine, TwoOptimizers({2: math.inf}), callbacks, logger=metrics)
    assert_close(full_weights(trainer), clipped_together([0, 1, 3, 4, 5, 6, 7]).weights)
    assert metrics["grad_clip_fraction"] == [1] * 7


def test_in_a_loop_too(tmp_path):
    run = PlainRun(optimizer=Both)
    body, callbacks = run.model["body"], [lb.GradientClip(0.05, joint=True), lb.NonFiniteGuard()]
    with lb.Loop(run.model, run.optimizer.optimizers, callbacks, log_folder=tmp_path) as loop:
        for number in range(5):
            with loop.step():
                loop.backward(F.mse_loss(body(batch(number)[0]), batch(number)[1]))
                body.net[2].bias.grad.mul_(math.nan if number == 2 else 1)
    assert_close(run.weights, clipped_together([0, 1, 3, 4]).weights)


def test_clipping_by_value_has_no_norm_to_join():
    with pytest.raises(lb.ConfigurationError, match="Remove `joint`"):
        lb.GradientClip(lb.rules.ByValue(1), joint=True)


def test_a_follower_that_accumulates_does_not_keep_a_bad_gradient():
    class SlowSecond(TwoOptimizers):
        def training_step(self, *_):
            self.manual_backward(self.loss() * (math.nan if self.batch_number == 9 else 1))
            for optimizer in self.optimizers()[: 2 if self.batch_number % 8 == 7 else 1]:
                optimizer.step()
                optimizer.zero_grad()

    fit("single", SlowSecond(batches=16), [guard := lb.NonFiniteGuard()])
    assert guard.num_skipped == 1
