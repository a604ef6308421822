"""Views and lists that are kept from step to step notice a tensor that has been replaced."""

import copy

import pytest

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.everything import STUDENT, TaughtNet
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.running import assert_close, at, fit, full_weights, on_engines, saved_average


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


def test_a_teacher_whose_weights_move_is_still_written():
    def teacher(*more):
        model = TaughtNet()
        fit("single", model, [*more, lb.EMATeacher(STUDENT, decay=lb.rules.ConstantDecay(0.5))])
        return model.teacher.state_dict()

    assert_close(teacher(at("on_train_batch_start", move_everything)), teacher(), 0)
