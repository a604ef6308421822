"""Views and lists that are kept from step to step notice a tensor that has been replaced."""

import copy

import pytest
import torch

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.everything import STUDENT, TaughtNet
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.mid_run import at_batch, rolling_back
from tests.support.regression import PlainRun, Regression
from tests.support.running import assert_close, at, fit, full_weights, on_engines, rank, saved_average


def move(tensor):
    """Gives it new memory, and spoils the old."""
    old, tensor.data = tensor.data, tensor.data.clone()
    old.fill_(7)


def move_everything(trainer, module):
    for tensor in (*module.parameters(), *module.buffers()):
        move(getattr(tensor, "_local_tensor", tensor))
    (optimizer,) = trainer.optimizers
    for tensor, state in optimizer.state.items():
        optimizer.state[tensor] = copy.deepcopy(state)


def run(engine, *more, **options):
    ema, model = lb.EMA(0.5), FaultyNet(9, faults={2: NAN, 7: SPIKE})
    rollback = lb.SpikeRollback(500, snapshot_every=1, confirm_steps=1)
    trainer = fit(engine, model, [*more, ema, lb.NonFiniteGuard(), rollback], **options)
    return full_weights(trainer), saved_average(ema), rollback.num_rollbacks


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@on_engines("single", "ddp", "tp")
def test_a_run_whose_tensors_move_at_every_step_equals_one_whose_tensors_stay(engine, precision):
    moved = run(engine, at("on_train_batch_start", move_everything), precision=precision)
    assert_close(moved, run(engine, precision=precision), 0)
    assert moved[2] == 1


@on_engines("zero2")
def test_an_engines_flat_masters_may_move(engine):
    def move_the_masters(trainer, module):
        for flat in trainer.optimizers[0].single_partition_of_fp32_groups:
            move(flat)

    ema = lb.EMA(0.5)
    trainer = fit(engine, FaultyNet(4), [ema, at("on_train_batch_end", move_the_masters)], limit_val_batches=0)
    assert_close(full_weights(trainer), plain_recovery.train(4).weights)
    assert_close(saved_average(ema), plain_recovery.train(4).average)


def test_a_phase_sees_the_tensors_that_an_earlier_phase_has_moved():
    class Moving(lb.StepCallback):
        def edit_model(self, batch):
            move_everything(model.trainer, model)

    def average(*more):
        nonlocal model
        fit("single", model := TaughtNet(), [lb.EMATeacher(STUDENT), *more, ema := lb.EMA(0.5)])
        return saved_average(ema)

    model = None
    assert_close(average(Moving()), average(), 0)


def test_a_teacher_whose_weights_move_is_still_written():
    def teacher(*more):
        model = TaughtNet()
        fit("single", model, [*more, lb.EMATeacher(STUDENT, decay=lb.rules.ConstantDecay(0.5))])
        return model.teacher.state_dict()

    assert_close(teacher(at("on_train_batch_start", move_everything)), teacher(), 0)


def test_a_rollback_keeps_the_dtype_that_the_optimizers_state_was_cast_to():
    def widen(module, optimizer):
        module.double()
        for state in optimizer.state.values():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name].data = state[name].data.double()

    trainer = fit("single", Regression(faults={6: 1e3}), [at_batch(3, widen), rolling_back()])
    assert_close(full_weights(trainer), PlainRun().train([0, 1, 2, 3, 4, 5, 7]).weights)


@on_engines("ddp")
def test_a_rollback_is_exact_when_one_rank_has_looked_into_the_optimizers_state(engine):
    def look(module, optimizer):
        return rank() == 0 and optimizer.state[module.body.net[2].weight].get("step")

    trainer = fit(engine, Regression(faults={4: 1e3}), [at_batch(0, look), rolling_back()])
    assert_close(full_weights(trainer), PlainRun().train([0, 1, 2, 3, 5, 6, 7]).weights)


def test_a_weight_that_is_cut_in_its_own_memory_is_rolled_back():
    def cut(module, optimizer):
        module.body.spare.data = module.body.spare.data[:2]

    model = Regression(faults={6: 1e3})
    model.body.spare = torch.nn.Parameter(torch.arange(4.0))
    weights = full_weights(fit("single", model, [at_batch(3, cut), rolling_back()]))
    assert_close(weights, PlainRun().train([0, 1, 2, 3, 4, 5, 7]).weights | {"body.spare": torch.arange(2.0)})


def test_new_parameters_in_the_places_of_old_ones_are_refused():
    def exchange(module, optimizer):
        module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
        optimizer.param_groups[0]["params"] = list(module.parameters())

    with pytest.raises(lb.UnsupportedError, match="joined the model after training had started"):
        fit("single", Regression(), [at_batch(3, exchange), lb.EMA(0.5)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_average_follows_weights_that_are_cast_in_mid_run(dtype):
    def cast(module, optimizer):
        module.to(dtype)
        optimizer.load_state_dict(optimizer.state_dict())

    def follow(trainer, module):
        for name, weight in full_weights(trainer).items():
            expected[name].lerp_(weight.float(), 0.5)

    ema, expected = lb.EMA(0.5), PlainRun().average
    fit("single", Regression(), [at_batch(3, cast), ema, at("on_train_batch_end", follow)])
    assert_close(saved_average(ema), expected)


def test_an_averaged_weight_that_changes_its_shape_is_refused_by_name():
    def shrink(module, optimizer):
        module.body.spare.data = module.body.spare.data[:1].clone()

    model = Regression()
    model.body.spare = torch.nn.Parameter(torch.arange(4.0))
    with pytest.raises(lb.UnsupportedError, match=r"body.spare has changed its shape from \(4,\) to \(1,\).*exclude"):
        fit("single", model, [at_batch(3, shrink), lb.EMA(0.5)])


def test_an_average_follows_a_buffer_that_is_transposed_in_its_own_memory():
    def transpose(module, optimizer):
        module.body.table = module.body.table.T

    ema, model, table = lb.EMA(0.5), Regression(batches=4), torch.arange(4.0).view(2, 2)
    model.body.register_buffer("table", table.clone())
    fit("single", model, [at_batch(3, transpose), ema])
    assert_close(saved_average(ema)["body.table"], (table + table.T) / 2)
