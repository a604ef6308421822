"""The manual's callback, derived from `StepCallback`, equals the plain loop under both hosts."""

from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from docs.examples.own_callback import SkipLargeGradients
from tests.support import plain_recovery
from tests.support.faulty import SPIKE, FaultyNet
from tests.support.looping import Job
from tests.support.models import Ramp
from tests.support.running import assert_close, fit, full_weights, on_engines

FAULTS = {1: SPIKE, 4: SPIKE}


@on_engines()
def test_under_a_trainer_and_across_a_resume(engine, tmp_path):
    saver, callback = ModelCheckpoint(tmp_path, "stop", every_n_train_steps=3), SkipLargeGradients(100)
    fit(engine, FaultyNet(faults=FAULTS), [SkipLargeGradients(100), saver], max_steps=3, enable_checkpointing=True)
    trainer = fit(engine, FaultyNet(faults=FAULTS), [callback], ckpt_path=tmp_path / "stop.ckpt")
    assert_close(full_weights(trainer), plain_recovery.train(6, skipped=FAULTS).weights)
    assert callback.skipped == 2


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_inside_a_loop_and_across_a_resume(engine, tmp_path):
    job, callback = Job(engine, [SkipLargeGradients(100)], faults=FAULTS), SkipLargeGradients(100)
    with job.loop as loop:
        job.train(3)
        loop.save(tmp_path)
    job = Job(engine, [callback], faults=FAULTS)
    with job.loop as loop:
        loop.load(tmp_path)
        job.train(6)
    assert_close(job.weights(), plain_recovery.train(6, skipped=FAULTS).weights)
    assert (callback.skipped, loop.metrics["skipped_steps"]) == (2, 2)


def test_its_state_goes_back_with_a_rollback():
    class CountSteps(lb.StepCallback):
        count = 0

        def after_update(self, step):
            self.count += step.applied

        def mark(self):
            return self.count

        def rewind(self, mark):
            self.count = mark

    counter, ema = CountSteps(), lb.EMA()
    rollback = lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1)
    fit("single", FaultyNet(7, faults={5: SPIKE}), [counter, ema, rollback])
    assert counter.count == ema.num_updates == 5


def test_a_verdict_from_a_callback_that_does_not_say_that_it_judges_is_an_error():
    class Forgetful(lb.StepCallback):
        def judge(self, step):
            return lb.Verdict.SKIP

    with pytest.raises(lb.ConfigurationError, match=r"Forgetful.*`judges = True`"):
        fit("single", FaultyNet(), [Forgetful()])


class OverridesAHook(lb.StepCallback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        pass


def test_a_hook_that_forgets_super_does_not_switch_the_other_callbacks_off():
    trainer = fit("single", FaultyNet(faults=FAULTS), [OverridesAHook(), lb.GradientClip()])
    assert trainer.callbacks[1].state_dict()["optimizers"][0]["steps"] == 6
    with pytest.raises(lb.UnsupportedError, match="never call OverridesAHook's `on_before_optimizer_step`"):
        Job("single", [OverridesAHook()])


@pytest.mark.parametrize(("reading", "flag"), [("norm", "reads_norm"), ("readings", "judges")])
def test_a_reading_that_no_one_has_asked_for_names_the_flag(reading, flag):
    class Curious(lb.StepCallback):
        def after_update(self, step):
            getattr(step, reading)

    with pytest.raises(lb.ConfigurationError, match=f"`{flag} = True`"):
        fit("single", FaultyNet(), [Curious()])


def test_the_runs_notes_are_saved_past_a_hook_that_forgets_super(tmp_path):
    class Forgetful(lb.StepCallback):
        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            checkpoint["own"] = 1

    fit("single", Ramp(), [Forgetful()]).save_checkpoint(tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt")["ballast_run"]["loss_divisor"] == 1


def test_it_may_be_a_dataclass_and_equal_another():
    @dataclass
    class CountSteps(lb.StepCallback):
        count: int = 0

        def after_update(self, step):
            self.count += 1

    callbacks = [CountSteps(), CountSteps()]
    job = Job("single", callbacks)
    with job.loop:
        job.train(2)
    fit("single", Ramp(3), callbacks)
    assert callbacks == [CountSteps(5), CountSteps(5)]
