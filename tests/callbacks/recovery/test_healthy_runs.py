"""With their defaults, the callbacks neither end nor worsen a run that has bad rows, heavy steps or empty ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_ballast as lb
from tests.support.faulty import SPIKE, FaultyRamp
from tests.support.models import filled
from tests.support.regression import WIDTH, Regression, batch, mlp, seeded
from tests.support.running import assert_close, at, fit, full_weights, on_engines

SHORT = lb.rules.Outliers(warmup_steps=4)


def train(losses, callbacks, folder, model=None):
    """`losses` makes the loss of each step from the model."""
    model = model or seeded(mlp)
    with lb.Loop(model, torch.optim.AdamW(model.parameters(), 0.01), callbacks, log_folder=folder) as loop:
        for loss_of in losses:
            with loop.step():
                loop.backward(loss_of(model))
    return model


def error(number):
    return lambda model: F.mse_loss(model(batch(number)[0]), batch(number)[1])


@pytest.mark.parametrize("shuffle", [pytest.param(True, marks=pytest.mark.exhaustive), False])
def test_a_bad_label_that_comes_back_in_each_epoch_is_only_skipped(shuffle, tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(640, 4)
    clean = inputs.sum(1, keepdim=True) + 0.3 * torch.randn(640, 1)
    loader = DataLoader(TensorDataset(inputs, clean.index_fill(0, torch.tensor(7), 999)), 8, shuffle=shuffle)
    losses = (lambda model, x=x, y=y: F.mse_loss(model(x), y) for _ in range(10) for x, y in loader)
    model = train(losses, [lb.GradientClip(), rollback := lb.SpikeRollback()], tmp_path, nn.Linear(4, 1))
    assert rollback.num_rollbacks == 0
    assert F.mse_loss(model(inputs), clean) < 0.1


@pytest.mark.parametrize("k", [200, *(pytest.param(k, marks=pytest.mark.exhaustive) for k in (8, 32, 64))])
def test_a_penalty_on_every_kth_step_becomes_part_of_the_run(k, tmp_path):
    def penalised(number):
        def loss_of(model):
            inputs = batch(number)[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return error(number)(model) + k * 0.01 * slope.square().sum(1).mean()

        return error(number) if number % k else loss_of

    train(map(penalised, range(810)), [rollback := lb.SpikeRollback()], tmp_path)
    counts = rollback.state_dict()["counts"]
    assert counts["rollbacks"] == 0
    assert counts["skipped"] <= 2


def test_a_regular_heavy_step_is_remembered_across_a_resume(tmp_path):
    def run(steps, **options):
        rollback = lb.SpikeRollback(outliers=SHORT, snapshot_every=5, confirm_steps=1)
        model = FaultyRamp(60, faults=dict.fromkeys((10, 20, 30, 40, 50), 20))
        trainer = fit("single", model, [rollback], max_steps=steps, max_epochs=-1, **options)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return rollback.state_dict()["counts"]

    assert run(25)["skipped"] == 2
    resumed = run(54, ckpt_path=tmp_path / "25.ckpt")
    assert (resumed["skipped"], resumed["shifts"], resumed["rollbacks"]) == (2, 1, 0)
    assert resumed == run(54)


@on_engines("single", "ddp", "zero2")
def test_a_step_that_one_rank_marks_as_expected_is_applied_on_all(engine):
    rollback = lb.SpikeRollback(outliers=SHORT)

    def mark(trainer, _):
        if trainer.global_step == 5 and trainer.is_global_zero:
            rollback.expect_spike()

    factor = 101 if engine == "single" else 201  # on one rank of two
    trainer = fit(engine, FaultyRamp(8, faults={5: factor, 6: SPIKE}), [rollback, at("on_before_backward", mark)])
    assert_close(full_weights(trainer)["body.w"], filled(107), 0)


WEIGHTS = {
    "zero at first": lambda number: float(number >= 100),
    "zero now and then": lambda number: float(number % 8 > 0),
}


@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("rule", ["adaptive", "zscore", "percentile"])
def test_learning_goes_on_after_steps_with_no_gradient(rule, weight, tmp_path):
    losses = (lambda model, n=n: error(n)(model) * weight(n) for n in range(400))
    model = train(losses, [lb.GradientClip(rule), rollback := lb.SpikeRollback()], tmp_path)
    assert error(1000)(model) < 0.02
    assert rollback.num_rollbacks == 0


def test_the_z_score_rule_follows_a_lasting_rise_of_the_norm():
    class Rising(Regression):
        def training_step(self, *_):
            return self.loss() * (1e-4 if self.batch_number < 30 else 1)

    model = Rising(lambda: nn.Linear(WIDTH, WIDTH), lambda own: torch.optim.SGD(own, 0.5), batches=150)
    fit("single", model, [lb.GradientClip("zscore")])
    assert error(1000)(model.body) < 0.1
