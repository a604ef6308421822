"""Skips, rollbacks and freezes under optimizers that are not torch's."""

import math
from functools import partial

import prodigyopt
import pytest
import pytorch_optimizer as zoo
import schedulefree
import torch

import lightning_ballast as lb
from tests.support.regression import Momentum, PlainRun, Regression, adamw
from tests.support.releases import needs
from tests.support.running import ENGINES, assert_close, at, fit, full_weights, leftovers, on_engines, saved_average


def training(optimizer):
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "prodigyopt": lambda parameters: prodigyopt.Prodigy(parameters, d0=1e-3),
    "schedulefree": lambda parameters: training(schedulefree.AdamWScheduleFree(parameters, 0.02, warmup_steps=8)),
    "Lookahead": lambda parameters: zoo.Lookahead(adamw(parameters), k=3),
    "OrthoGrad": lambda parameters: zoo.OrthoGrad(adamw(parameters)),
    "Magma": lambda parameters: zoo.Magma(adamw(parameters), mask_prob=1.0),
    "TRAC": lambda parameters: zoo.TRAC(adamw(parameters)),
    "DAdaptAdam": zoo.DAdaptAdam,
    "SOAP": lambda parameters: zoo.SOAP(parameters, lr=0.01, precondition_frequency=3),
    "StableSPAM": lambda parameters: zoo.StableSPAM(parameters, lr=0.01),
    "AdaShift": partial(zoo.AdaShift, lr=0.01, keep_num=2),
    **{
        name: partial(getattr(zoo, name), lr=0.01)
        for name in (
            *("AdaBelief", "Adan", "AdEMAMix", "AggMo", "ASGD", "CAME", "Lamb", "Lion"),
            *("MADGRAD", "Ranger", "ScalableShampoo"),
        )
    },
}
# The oldest numpy admits only a release of that package which lacks these, or whose AdaShift gives NaN.
RECENT = dict.fromkeys(
    ["OrthoGrad", "Magma", "SOAP", "StableSPAM", "AdaShift"], needs("pytorch_optimizer", "4.1", "An optimizer")
)
every_optimizer = pytest.mark.parametrize(
    "optimizer", [pytest.param(make, id=name, marks=RECENT.get(name, ())) for name, make in OPTIMIZERS.items()]
)


def going_back():
    return lb.SpikeRollback(100, snapshot_every=4, confirm_steps=1)


@every_optimizer
def test_a_skip_equals_the_loop_without_that_batch(optimizer):
    model = Regression(optimizer=optimizer, batches=10, faults={0: math.nan, 4: math.nan})
    trainer = fit("single", model, [lb.NonFiniteGuard()])
    assert_close(full_weights(trainer), PlainRun(optimizer=optimizer).train([1, 2, 3, 5, 6, 7, 8, 9]).weights, 0)


@every_optimizer
def test_a_rollback_equals_the_loop_without_the_lost_batches(optimizer):
    # Back to the start, before there is any state, and twice to the snapshot of four steps.
    model = Regression(optimizer=optimizer, batches=20, faults=dict.fromkeys((2, 10, 13), 1e3))
    trainer = fit("single", model, [going_back()])
    assert_close(full_weights(trainer), PlainRun(optimizer=optimizer).train([3, 4, 5, 6, *range(14, 20)]).weights, 0)


@every_optimizer
def test_a_window_equals_the_loop_that_drops_those_gradients(optimizer):
    plain = PlainRun(optimizer=optimizer)
    plain.train(range(9), lambda number: 3 <= number <= 4 and plain.model["body"].net[0].zero_grad())
    trainer = fit("single", Regression(optimizer=optimizer, batches=9), [lb.LayerFreezer({"body.net.0": [3, 4]})])
    assert_close(full_weights(trainer), plain.weights, 0)


@on_engines()
def test_a_withheld_step_never_reaches_the_optimizer_and_a_rollback_rewinds_its_counts(engine):
    made = []

    def make(parameters):
        made.append(Momentum(parameters))
        return made[-1]

    model = Regression(optimizer=make, batches=11, faults={1: math.nan, 8: 1e3})
    trainer = fit(engine, model, [lb.NonFiniteGuard(), lb.SpikeRollback(100, snapshot_every=2, confirm_steps=2)])
    assert_close(full_weights(trainer), PlainRun(optimizer=Momentum).train([0, 2, 3, 4, 9, 10]).weights)
    assert made[0].calls == made[0].state["total"] == made[0].param_groups[0]["count"] == 6
    assert not leftovers(trainer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "name"),
    [(engine, name) for engine in ("ddp", "fsdp1", "fsdp2", "zero0", "zero3") for name in ("schedulefree", "AdEMAMix")]
    + [(engine, "Lookahead") for engine in ("ddp", "fsdp1", "zero0")],  # By itself, it fails under the other two.
)
def test_elementwise_optimizers_heal_on_the_engines(engine, name):
    model = Regression(optimizer=OPTIMIZERS[name], batches=12, faults={0: math.nan, 8: 1e3})
    trainer = fit(engine, model, [lb.NonFiniteGuard(), going_back()])
    assert_close(full_weights(trainer), PlainRun(optimizer=OPTIMIZERS[name]).train([1, 2, 3, 4, 9, 10, 11]).weights)


@on_engines()
def test_a_frozen_weight_stays_still_where_a_missing_gradient_counts_as_zero(engine):
    seen = []
    note = at("on_train_batch_end", lambda trainer, _: seen.append(full_weights(trainer)))
    fit(engine, Regression(optimizer=Momentum), [lb.LayerFreezer({"body.net.0": [3, 5]}), note])
    frozen, trained = ([each[f"body.net.{layer}.weight"] for each in seen] for layer in (0, 2))
    assert_close(frozen[5], frozen[2], 0)
    assert not torch.equal(frozen[6], frozen[5])
    assert not torch.equal(trained[5], trained[4])


def test_a_wholly_frozen_group_stays_still_too():
    def two_groups(parameters):
        return Momentum([{"params": parameters[:2]}, {"params": parameters[2:]}])

    trainer = fit("single", Regression(optimizer=two_groups), [lb.LayerFreezer({"body.net.0": [3, -1]})])
    expected = PlainRun(optimizer=two_groups).train(range(3)).weights
    assert_close(full_weights(trainer)["body.net.0.weight"], expected["body.net.0.weight"], 0)
    assert len(trainer.optimizers[0].state_dict()["state"]) == 5  # Four parameters, and the total.


def test_a_rollback_leaves_what_a_schedule_has_set():
    def schedule(optimizer, number):
        optimizer.param_groups[0].update(lr=0.01 / (1 + number), weight_decay=0.1 * number)

    plain = PlainRun(optimizer=zoo.AdaBelief)
    plain.train([0, 1, 2, 3, 7], lambda number: schedule(plain.optimizer, number))
    setting = at("on_before_backward", lambda trainer, _: schedule(trainer.optimizers[0], trainer.global_step))
    seen = []
    note = at("on_train_batch_end", lambda trainer, _: seen.append(trainer.optimizers[0].param_groups[0]["lr"]))
    trainer = fit("single", Regression(optimizer=zoo.AdaBelief, faults={6: 1e3}), [setting, note, going_back()])
    assert_close(full_weights(trainer), plain.weights, 0)
    assert seen[6] == 0.01 / 7


@pytest.mark.parametrize("second", [adamw, torch.optim.Adagrad, Momentum])
@on_engines(*ENGINES[:2], "fsdp2")
def test_a_rollback_across_a_change_of_optimizer_starts_the_new_one_afresh(engine, second):
    def switch(trainer, module):
        if trainer.global_step == 5:
            trainer.optimizers = [second(list(module.parameters()))]

    ema, plain = lb.EMA(0.5), PlainRun(optimizer=Momentum).train(range(4))
    model = Regression(optimizer=Momentum, batches=11, faults={7: 1e3})
    trainer = fit(engine, model, [at("on_train_batch_start", switch), ema, going_back()])
    plain.optimizer = second(list(plain.model.parameters()))
    plain.train([8, 9, 10])
    assert_close((full_weights(trainer), saved_average(ema)), (plain.weights, plain.average))
