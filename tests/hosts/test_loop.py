"""The same callbacks in a loop with no Trainer equal the plain loop."""

import math
import pickle

import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support import plain, plain_recovery
from tests.support.faulty import NAN, SPIKE
from tests.support.looping import LOOP_ENGINES, Job, Model
from tests.support.models import Block
from tests.support.running import assert_close, incidents, logged_messages, on_engines, rank, saved_average

WINDOWS = {"net.blocks.0": [0, 3], "net.tokens": [3, 5], "net.blocks.1.gain": -1}


def frozen(step):
    return ["net.blocks.1.gain"] + ["net.blocks.0"] * (step <= 3) + ["net.tokens"] * (3 <= step <= 5)


def seven_callbacks(folder):
    return [
        lb.EMA(0.5),
        lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1),
        lb.UnusedParameters(action="raise"),
        lb.GradientClip(),
        lb.LayerFreezer(WINDOWS),
        lb.PostHocEMA(folder / "posthoc", snapshot_every=2),
        lb.NonFiniteGuard(),
    ]


@pytest.mark.parametrize("accumulate", [1, 3])
@on_engines(*LOOP_ENGINES)
def test_seven_callbacks_equal_the_plain_loop(engine, accumulate, tmp_path):
    callbacks = seven_callbacks(tmp_path)
    job = Job(engine, callbacks, faults={accumulate: NAN, 5 * accumulate: SPIKE}, log_folder=tmp_path)
    expected = plain_recovery.train(8, frozen=frozen, skipped=[1], rolled_back=[5], clip=True, accumulate=accumulate)
    with job.loop:
        job.train(8, accumulate)
        with callbacks[0].averaged():
            assert_close(job.output(), expected.output(averaged=True))
        assert_close(job.weights(), expected.weights)
    assert [each["kind"] for each in incidents(tmp_path)] == ["skip", "thaw", "rollback", "thaw"]
    assert len(pickle.dumps(callbacks)) < 100_000


@on_engines(*LOOP_ENGINES)
def test_metrics_reach_the_users_function_on_rank_0(engine):
    rows, expected = [], plain.train(4, threshold=plain.adaptive())
    job = Job(engine, [lb.GradientClip()], log=lambda metrics, step: rows.append((step, metrics)), log_every_n_steps=2)
    with job.loop:
        job.train(4)
    norms = [(step, pytest.approx(expected.norms[step - 1], rel=1e-5)) for step in (2, 4)]
    assert [(step, metrics["grad_norm"]) for step, metrics in rows] == ([] if rank() else norms)
    assert float(job.loop.metrics["grad_norm"]) == norms[-1][1]


@pytest.mark.parametrize("optimizer", ["sgd", "fused"])
@on_engines("single", "ddp", "fsdp1", "fsdp2", "single-fabric", "ddp-fabric")
def test_with_a_loss_scaler_an_overflow_is_skipped_and_not_averaged(engine, optimizer):
    ema, guard = lb.EMA(0.5), lb.NonFiniteGuard()
    job = Job(engine, [ema, lb.GradientClip(), guard], optimizer=optimizer, loss_scale=256, faults={4: 1e9})
    with job.loop:
        job.train(5, accumulate=2)
    expected = plain_recovery.train(5, optimizer=optimizer, skipped=[2], clip=True, accumulate=2)
    assert_close([job.weights(), saved_average(ema)], [expected.weights, expected.average], 0.005)
    assert (ema.num_updates, guard.num_skipped) == (4, 0)


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"])
@on_engines("ddp")
def test_the_users_ddp_wrapper_follows_each_freeze_and_trains_everything_afterwards(engine, option):
    job = Job(engine, [lb.LayerFreezer({"net.blocks.0": [1, 2], "net.blocks.1": [3, -1]})], ddp_options={option: True})
    with job.loop:
        job.train(5)
    for step in (5, 6):  # These have no Ballast in them.
        job.loss(step).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
    names = {1: ["net.blocks.0"], 2: ["net.blocks.0"], 3: ["net.blocks.1"], 4: ["net.blocks.1"]}
    assert_close(job.weights(), plain_recovery.train(7, frozen=lambda step: names.get(step, [])).weights)


@on_engines("ddp")
def test_micro_batches_that_ddp_does_not_reduce(engine):
    job = Job(engine, [lb.GradientClip(), lb.UnusedParameters(action="raise")])
    with job.loop as loop:
        for step in range(3):
            with loop.step():
                with job.model.no_sync():
                    loop.backward(job.loss(2 * step))
                loop.backward(job.loss(2 * step + 1))
    assert_close(job.weights(), plain_recovery.train(3, clip=True, accumulate=2).weights)


@on_engines(*LOOP_ENGINES)
def test_the_average_is_usable_after_the_loop(engine):
    ema, expected = lb.EMA(0.5), plain.train(3)
    job = Job(engine, [ema])
    with job.loop:
        job.train(3)
    with ema.averaged(job.model):
        assert_close(job.output(), expected.output(averaged=True))
    assert_close(job.weights(), expected.weights)
    ema.copy_to()
    assert_close(job.output(), expected.output(averaged=True))


@on_engines("single", "ddp", "fsdp2")
def test_an_unused_parameter_is_named_and_logged_once(engine):
    model, watcher = Model(), lb.UnusedParameters(action="fill")
    model.dead = nn.Linear(2, 2, bias=False)
    job = Job(engine, [watcher], model=model)
    with logged_messages() as messages, job.loop:
        job.train(3)
    assert watcher.report.never_used == ["dead.weight"]
    assert len(messages) == (rank() == 0)


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_a_teacher_follows_its_student(engine):
    model = Model()
    model.teacher = Block().requires_grad_(False)
    job = Job(engine, [lb.EMATeacher("net.blocks.1", decay=lb.rules.ConstantDecay(0.5))], model=model)
    with job.loop:
        job.train(4)
    assert_close(job.weights()["teacher.up.weight"], plain.train(4).average["net.blocks.1.up.weight"])


def test_two_optimizers_step_together_and_the_average_moves_once():
    model, ema = nn.ParameterList([torch.zeros(1), torch.zeros(1)]), lb.EMA(0.5)
    optimizers = [torch.optim.SGD([parameter], lr=1.0) for parameter in model]
    with lb.Loop(model, optimizers, [ema, lb.GradientClip(1.0)]) as loop:
        for _ in range(2):
            with loop.step():
                loop.backward(-(5 * model[0] + 0.5 * model[1]).sum())
    assert_close(saved_average(ema), {"0": torch.tensor([1.25]), "1": torch.tensor([0.625])})


def test_a_step_that_raises_or_has_no_backward_changes_nothing(tmp_path):
    model, ema = nn.Linear(1, 1, bias=False), lb.EMA(0.5)
    nn.init.zeros_(model.weight)
    callbacks = [ema, lb.NonFiniteGuard(max_consecutive=1)]
    with lb.Loop(model, torch.optim.SGD(model.parameters(), lr=1.0), callbacks, log_folder=tmp_path) as loop:
        with pytest.raises(MemoryError), loop.step():
            loop.backward(100 * model.weight.sum())
            raise MemoryError
        with loop.step():
            pass
        with loop.step():
            loop.backward(-model.weight.sum())
        with pytest.raises(lb.NonFiniteError), loop.step():
            loop.backward(math.nan * model.weight.sum())
    assert (model.weight.item(), ema.num_updates, loop.global_step) == (1, 1, 3)


def line_and_loop(callbacks, folder):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    return model, lb.Loop(model, torch.optim.SGD(model.parameters(), lr=0.1), callbacks, log_folder=folder)


def test_a_step_that_was_given_up_leaves_neither_its_loss_nor_its_buffers_behind(tmp_path):
    rollback = lb.SpikeRollback(max_loss=10)
    model, loop = line_and_loop([rollback], tmp_path)
    with loop:
        with pytest.raises(MemoryError), loop.step():
            loop.backward(model(torch.full((2, 1), math.nan)).sum().nan_to_num() + 1000)
            raise MemoryError
        with loop.step():
            loop.backward(model(torch.tensor([[0.0], [1.0]])).sum())
    assert (rollback.num_rollbacks, model[1].num_batches_tracked) == (0, 1)
    assert model[1].running_mean.isfinite()


def test_a_backward_or_a_step_of_the_users_own_is_an_error(tmp_path):
    model, loop = line_and_loop([lb.EMA()], tmp_path)
    with loop:
        with pytest.raises(lb.ConfigurationError, match=r"in place of `loss\.backward\(\)`"), loop.step():
            model[0].bias.sum().backward()
        with pytest.raises(lb.ConfigurationError, match=r"SGD\.step\(\) was called where no callback"), loop.step():
            loop.backward(model[0].bias.sum())
            loop._optimizers[0].step()
    assert loop.global_step == 0


def test_a_frozen_module_stays_in_the_mode_that_the_user_has_set_last(tmp_path):
    model, loop = line_and_loop([lb.LayerFreezer(["1"])], tmp_path)
    with loop:
        with loop.step():
            loop.backward(model(torch.ones(2, 1)).sum())
        model.eval()
    assert not model[1].training


@pytest.mark.parametrize("order", [1, -1])
def test_a_callback_that_gives_up_does_not_cut_the_others_short(order, tmp_path):
    callbacks = [lb.UnusedParameters(action="raise"), lb.PostHocEMA(tmp_path / "posthoc", snapshot_every=1)]
    model, loop = line_and_loop(callbacks[::order], tmp_path)
    with pytest.raises(lb.UnusedParametersError), loop, loop.step():
        loop.backward(model[0].bias.sum())
    assert len(list(tmp_path.glob("posthoc/*"))) == 2
