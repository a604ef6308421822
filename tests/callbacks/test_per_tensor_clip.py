"""AdaGC, and a rule for each optimizer."""

from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_ballast as lb
from lightning_ballast.rules import AdaptiveNorm, ByValue, PerTensorNorm
from tests.support import plain_tuning
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.looping import Job
from tests.support.models import Linear, ThreeFour, TwoPlayers
from tests.support.plain_tuning import AdaGC
from tests.support.plugin import on_ranks
from tests.support.running import (
    ENGINES,
    TORCH_ENGINES,
    Metrics,
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    full_weights,
    logged_messages,
    on_engines,
)

train = partial(plain_tuning.train, rate=lambda name, step: 0.05)


def per_tensor():
    return lb.GradientClip(PerTensorNorm(warmup_steps=2))


@on_engines(*ENGINES, "zero2-offload", "zero3-small-groups")
def test_it_equals_the_plain_loop_and_a_late_thaw_has_its_own_warm_up(engine):
    metrics, reference = Metrics(), AdaGC(2)
    callbacks = [per_tensor(), lb.LayerFreezer({"net.blocks.0": 3, "net.blocks.1.gain": -1})]
    trainer = fit(engine, FaultyNet(7, "sgd"), callbacks, logger=metrics, limit_val_batches=0)
    expected = train(
        range(7), clip=reference, frozen=lambda step: ["net.blocks.1.gain", *["net.blocks.0"] * (step < 3)]
    )
    assert_close(full_weights(trainer), expected)
    assert metrics["clipped_tensors"] == reference.clipped
    assert len(set(reference.clipped)) > 2


@on_engines()
def test_a_skip_and_a_rollback_leave_no_trace_in_the_history_and_a_step_has_one_collective(engine):
    model, counts = FaultyNet(8, "sgd", faults={1: NAN, 5: SPIKE}), []
    callbacks = [per_tensor(), lb.NonFiniteGuard(), lb.SpikeRollback(500, snapshot_every=3, confirm_steps=0)]
    trainer = fit(engine, model, callbacks, limit_val_batches=0)
    assert_close(full_weights(trainer), train([0, 2, 3, 6, 7], clip=AdaGC(2)))
    for more in ([], [per_tensor(), lb.NonFiniteGuard()]):
        mark = at("on_train_batch_start", lambda *_: counts.append(collectives_so_far()))
        fit(engine, FaultyNet(4), [mark, *more], limit_val_batches=0)
    assert counts[7] - counts[6] == counts[3] - counts[2] + collectives_added_to_a_step()


def part(engine, accumulate, folder, resume):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=0 if resume else -1)
    options = {"accumulate_grad_batches": accumulate, "enable_checkpointing": True, "max_steps": 6 if resume else 3}
    callbacks, path = [per_tensor(), lb.ExactResume(), saver], folder / "step=3.ckpt" if resume else None
    return full_weights(fit(engine, FaultyNet(6 * accumulate, "sgd"), callbacks, ckpt_path=path, **options))


@pytest.mark.parametrize(("first", "second"), [("zero3", "single"), ("single", "zero2"), ("fsdp1", "tp")])
def test_the_history_moves_to_another_engine_and_number_of_ranks(first, second, tmp_path):
    for engine, resume in ((first, False), (second, True)):
        arguments = engine, 2, tmp_path, resume
        weights = part(*arguments) if engine == "single" else on_ranks(2, part, *arguments)[0]
    assert_close(weights, train(range(6), clip=AdaGC(2), accumulate=2))


@on_engines("single", "fsdp1")
def test_in_a_loop_across_a_save(engine, tmp_path):
    first, second = (Job(engine, [per_tensor()], optimizer="sgd") for _ in range(2))
    with first.loop:
        first.train(3, accumulate=2)
        first.loop.save(tmp_path / "loop")
    with second.loop:
        second.loop.load(tmp_path / "loop")
        second.train(6, accumulate=2)
    assert_close(second.weights(), train(range(6), clip=AdaGC(2), accumulate=2))


class Slopes(Linear):
    """The gradient is (3, 4) times each factor in turn."""

    def __init__(self, factors, **options):
        super().__init__([3.0, 4.0], len(factors), **options)
        self.factors = factors

    def training_step(self, batch, batch_idx):
        return self.factors[batch_idx] * super().training_step(batch, batch_idx)


@pytest.mark.parametrize("options", [{}, {"loss_scale": 64}], ids=["fp32", "scaled"])
@on_engines("single", "zero2")
def test_a_zero_gradient_does_not_stop_a_tensor(engine, options):
    rule = PerTensorNorm(factor=2, smoothing=0.5, warmup_steps=1)
    model = Slopes([0, 0, 1, 0, 1, 1], optimizer=partial(torch.optim.SGD, lr=1.0, fused=engine == "single"))
    trainer = fit(engine, model, [lb.GradientClip(rule)], **options)
    # The levels are 1 and 1.5, so the clipped norms are 1, 2 and 3.
    assert_close(full_weights(trainer)["body.w"], -6 * torch.tensor([0.6, 0.8]), 5e-3 if options else 1e-5)


def test_tensors_that_are_large_scalar_or_outside_the_model():
    model, outside = nn.ParameterList([torch.zeros(4_000_000), torch.zeros(())]), nn.Parameter(torch.zeros(1))
    clip = lb.GradientClip(PerTensorNorm(factor=1, warmup_steps=1, max_norm=1e9))
    with lb.Loop(model, torch.optim.SGD([*model, outside], lr=1.0), [clip]) as loop:
        for slopes in ((0.1, 2, 3), (0.5, 1, 30)):
            with loop.step():
                loop.backward(sum(slope * each.sum() for slope, each in zip(slopes, [*model, outside], strict=True)))
    assert_close([model[0][0], model[1], outside[0]], [torch.tensor(each) for each in (-0.2, -3.0, -6.0)])


def test_the_operations_in_a_step_do_not_grow_with_the_tensors():
    def operations(tensors):
        model, seen = nn.ParameterList(torch.ones(2) for _ in range(tensors)), []

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                seen.append(operation)
                return operation(*args, **kwargs or {})

        with lb.Loop(model, torch.optim.SGD(model.parameters(), foreach=True), [per_tensor()]) as loop:
            for watcher in (nullcontext(), Counting()):
                with ExitStack() as until_the_step_has_ended, loop.step():
                    loop.backward(sum(each.sum() for each in model))
                    until_the_step_has_ended.enter_context(watcher)
        return len(seen)

    assert 0 < operations(10) == operations(100)


@on_engines(*TORCH_ENGINES)
def test_each_optimizer_has_its_own_rule(engine):
    options = {"strategy_options": {"find_unused_parameters": True}} if engine == "ddp" else {}
    metrics, rules = Metrics(), [ByValue(3.5), PerTensorNorm(factor=2, warmup_steps=1, max_norm=0.1)]
    trainer = fit(engine, TwoPlayers(2), [lb.GradientClip(rules)], logger=metrics, **options)
    expected = {"generator.w": -2 * torch.tensor([3, 3.5]), "critic.w": -0.3 * torch.tensor([0.6, 0.8])}
    assert_close(full_weights(trainer), expected)
    assert metrics["clipped_tensors/optimizer_1"] == [1, 1]


def test_an_optimizer_with_no_rule_is_measured_and_left_alone():
    metrics = Metrics()
    trainer = fit("single", TwoPlayers(1), [lb.GradientClip([None, 0.25])], logger=metrics)
    expected = {"generator.w": -torch.tensor([3.0, 4.0]), "critic.w": -torch.tensor([0.15, 0.2])}
    assert_close(full_weights(trainer), expected)
    assert (metrics["grad_norm/optimizer_0"], metrics["max_grad_norm/optimizer_0"]) == ([5], [])


def test_a_resume_keeps_the_history_of_each_optimizer_whose_rule_is_the_same(tmp_path):
    mean = AdaptiveNorm(mean_factor=1, std_factor=0)
    fit("single", TwoPlayers(1), [lb.GradientClip([2.0, mean])]).save_checkpoint(tmp_path / "a.ckpt")
    metrics, clip = Metrics(), lb.GradientClip([mean, mean])
    with logged_messages() as messages:
        fit("single", TwoPlayers(1), [clip], ckpt_path=tmp_path / "a.ckpt", max_epochs=2, logger=metrics)
    assert metrics["max_grad_norm/optimizer_0"] + metrics["max_grad_norm/optimizer_1"] == pytest.approx([1, 0.75])
    assert ["starts afresh" in message for message in messages] == [True]


@on_engines("single", "zero2")
def test_a_list_must_have_a_rule_for_each_optimizer(engine):
    with pytest.raises(lb.ConfigurationError, match=r"lists 2 rules, and the run's optimizers are \[\w+\]"):
        fit(engine, ThreeFour(), [lb.GradientClip([1.0, 2.0])])
    trainer = fit(engine, ThreeFour(), [lb.GradientClip([1.0])])
    assert_close(full_weights(trainer)["body.w"], torch.tensor([-0.6, -0.8]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lb.GradientClip([]), "clips nothing"),
        (lambda: lb.GradientClip([None, None]), "clips nothing"),
        (lambda: lb.GradientClip([1.0, "adptive"]), "got 'adptive'"),
        (lambda: lb.GradientClip([1.0, 2.0], joint=True), "Remove `joint`"),
        (lambda: lb.GradientClip("per_tensor", joint=True), "Remove `joint`"),
        (lambda: PerTensorNorm(factor=0.9), "`factor` must be a finite number, at least 1"),
    ],
)
def test_meaningless_rules(make, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        make()
