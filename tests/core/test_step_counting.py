"""Averages and histories advance with the steps that were really applied."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import lightning_ballast as lb
from tests.support.models import Ramp, TwoPlayers, filled
from tests.support.releases import needs
from tests.support.running import (
    TORCH_ENGINES,
    ZERO,
    Metrics,
    assert_close,
    at,
    fit,
    full_weights,
    logged_messages,
    on_engines,
    saved_average,
)


def clip_steps(clip):
    return clip.state_dict()["optimizers"][0]["steps"]


@on_engines("ddp", *ZERO)
def test_an_epoch_that_is_no_multiple_of_the_accumulation(engine):
    ema, clip = lb.EMA(0.5), lb.GradientClip()
    with logged_messages() as messages:
        trainer = fit(engine, Ramp(5), [ema, clip], accumulate_grad_batches=2, max_epochs=2)
    assert (ema.num_updates, clip_steps(clip), trainer.global_step) == (6, 6, 6)
    assert clip.state_dict()["optimizers"][0]["history"].isfinite().sum() == 1 + 6
    assert not messages


@on_engines("ddp", *ZERO)
def test_deepspeed_divides_the_loss_twice_with_no_callback_at_all(engine):
    trainer = fit(engine, Ramp(2), accumulate_grad_batches=2)
    assert_close(full_weights(trainer)["body.w"], filled(1 if engine == "ddp" else 0.5), 0)


def test_two_optimizers_make_one_update_a_batch():
    ema = lb.EMA(0.5)
    trainer = fit("single", TwoPlayers(), [ema])
    assert (trainer.global_step, ema.num_updates) == (8, 4)
    assert_close(saved_average(ema)["generator.w"], -3.0625 * torch.tensor([3.0, 4.0]), 0)


@pytest.mark.parametrize("rule", [100, lb.rules.ByValue(100), None], ids=["norm", "value", "no-clipping"])
@on_engines(*TORCH_ENGINES, *ZERO, "zero2-offload", "zero3-offload")
def test_a_step_that_the_scaler_skips_does_not_count(engine, rule):
    ema, clips = lb.EMA(0.5), [lb.GradientClip(rule)] if rule else []
    trainer = fit(engine, Ramp(5, overflow_at=[2]), [ema, *clips], loss_scale=16)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)
    assert [ema.num_updates, *map(clip_steps, clips)] == [4] * (1 + len(clips))


@pytest.mark.parametrize("rule", [100, lb.rules.ByValue(100), None], ids=["norm", "value", "no-clipping"])
@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_a_step_that_a_fused_optimizer_skips_does_not_count(engine, rule):
    # With a constant gradient, each step of Adam moves the weights by the learning rate.
    model = Ramp(5, overflow_at=[2], optimizer=partial(torch.optim.AdamW, lr=1.0, weight_decay=0, fused=True))
    ema, clips = lb.EMA(0.5), [lb.GradientClip(rule)] if rule else []
    trainer = fit(engine, model, [ema, *clips], loss_scale=16)
    assert_close(full_weights(trainer)["body.w"], filled(4), 1e-4)
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 1e-4)
    assert [ema.num_updates, *map(clip_steps, clips)] == [4] * (1 + len(clips))


@needs("deepspeed", "0.19.8", "DeepSpeed's own skip of a non-finite fp32 step")
@on_engines("zero1", "zero2", "zero3")
def test_a_step_that_deepspeed_skips_in_fp32_does_not_count(engine):
    ema = lb.EMA(0.5)
    fit(engine, Ramp(5, overflow_at=[2]), [ema, lb.GradientClip(100)])
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)


class SkipsThirdBatch(Ramp):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else super().training_step(batch, batch_idx)


@pytest.mark.parametrize("loss_scale", [None, 16])
def test_a_training_step_that_returns_none_does_not_count(loss_scale):
    ema, clip = lb.EMA(0.5), lb.GradientClip(100)
    fit("single", SkipsThirdBatch(5), [ema, clip], loss_scale=loss_scale)
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)
    assert clip_steps(clip) == 4


def test_an_optimizer_that_runs_the_closure_several_times_counts_once():
    model, ema = Ramp(2, optimizer=partial(torch.optim.LBFGS, max_iter=3)), lb.EMA(0.5)
    fit("single", model, [ema])
    assert len(model.seen["train"]) > 2
    assert ema.num_updates == 2


class ManualRamp(Ramp):
    def __init__(self, through_lightning=True, steps_a_batch=1):
        super().__init__(4 // steps_a_batch)
        self.automatic_optimization = False
        self.through_lightning, self.steps_a_batch = through_lightning, steps_a_batch

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=self.through_lightning)
        for _ in range(self.steps_a_batch):
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()


@on_engines()
def test_manual_optimization(engine):
    model, ema = ManualRamp(), lb.EMA(0.5)
    metrics = Metrics()
    trainer = fit(engine, model, [ema, lb.GradientClip(5**0.5 / 2)], logger=metrics)
    assert metrics["grad_norm"] == pytest.approx([5**0.5] * 4)
    assert_close(full_weights(trainer)["body.w"], filled(4 / 2))
    assert_close(model.seen["validate"], [filled(3.0625 / 2)])
    assert not getattr(trainer.optimizers[0], "_optimizer_step_post_hooks", None)


def test_two_steps_of_one_optimizer_in_a_batch_are_both_clipped_and_averaged_once():
    ema, clip = lb.EMA(0.5), lb.GradientClip(100)
    fit("single", ManualRamp(steps_a_batch=2), [ema, clip])
    assert (clip_steps(clip), ema.num_updates) == (4, 2)
    assert_close(saved_average(ema)["body.w"], filled(2.5), 0)


@on_engines("single", "ddp")
def test_a_step_that_bypasses_lightning_is_an_error(engine):
    with pytest.raises(lb.UnsupportedError, match=r"SGD.step\(\) was called past Lightning.*self.optimizers\(\)"):
        fit(engine, ManualRamp(through_lightning=False), [lb.EMA()])


def test_the_order_does_not_matter_after_a_resume_from_an_interrupted_batch(tmp_path):
    def interrupt(trainer, module):
        if trainer.global_step == 2:
            raise KeyError

    with pytest.raises(KeyError):
        callbacks = [lb.EMA(0.5), at("on_before_backward", interrupt), OnExceptionCheckpoint(tmp_path)]
        fit("single", Ramp(), callbacks, enable_checkpointing=True)
    ema, seen = lb.EMA(0.5), []
    look = at(
        "on_train_batch_end", lambda trainer, _: seen.append(ema.state_dict()["num_updates"] - trainer.global_step)
    )
    fit("single", Ramp(), [look, ema], ckpt_path=tmp_path / "on_exception.ckpt")
    assert seen == [0, 0]
