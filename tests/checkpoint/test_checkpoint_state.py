"""What a checkpoint holds, and what happens to one that does not fit."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.rules import AdaptiveNorm
from tests.support import ROOT
from tests.support.models import Linear, Ramp, ThreeFour, filled
from tests.support.running import (
    Metrics,
    assert_close,
    at,
    fit,
    full_weights,
    logged_messages,
    on_engines,
    rank,
    saved_average,
    saving_on_exception,
)

FIXTURES = ROOT / "tests" / "fixtures"


def save_at_step_two(hook, path, **options):
    return at(hook, lambda trainer, _: trainer.global_step == 2 and trainer.save_checkpoint(path, **options))


def check_resumed_ramp(engine, path, **options):
    model = Ramp()
    trainer = fit(engine, model, [lb.EMA(0.5)], ckpt_path=path, num_sanity_val_steps=1, val_check_interval=2, **options)
    assert_close(model.seen["train"], [filled(2), filled(3)], 0)
    assert_close(model.seen["validate"][-1], filled(3.0625), 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@on_engines()
def test_a_monitored_checkpoint_holds_the_live_weights_and_is_ranked_by_the_average(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "best", monitor="score", mode="min")
    fit(engine, Ramp(), [lb.EMA(0.5), saver], enable_checkpointing=True, val_check_interval=2, num_sanity_val_steps=1)
    assert saver.best_model_score == 1.25
    check_resumed_ramp(engine, saver.best_model_path)
    if Path(saver.best_model_path).is_file():
        stored = torch.load(saver.best_model_path, weights_only=True)
        assert_close(stored["state_dict"]["body.w"], filled(2), 0)
        assert_close(stored["callbacks"]["ballast.EMA"]["average"]["tensors"]["body.w"], filled(1.25), 0)


@on_engines()
def test_a_checkpoint_saved_during_validation_holds_the_live_weights(engine, tmp_path):
    model, path = Ramp(), tmp_path / "during.ckpt"
    fit(engine, model, [lb.EMA(0.5), save_at_step_two("on_validation_batch_start", path)], val_check_interval=2)
    assert_close(model.seen["validate"], [filled(1.25), filled(3.0625)], 0)
    check_resumed_ramp(engine, path)


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_so_does_a_weights_only_one_if_asked(engine, tmp_path):
    saver = save_at_step_two("on_validation_epoch_end", tmp_path / "weights.ckpt", weights_only=True)
    fit(engine, Ramp(), [lb.EMA(0.5, weights_only="live"), saver], val_check_interval=2)
    assert_close(torch.load(tmp_path / "weights.ckpt")["state_dict"]["body.w"], filled(2), 0)


@on_engines("single", "zero2")
def test_a_callback_that_saves_before_ballasts_turn_gets_this_steps_update(engine, tmp_path):
    path = tmp_path / "early.ckpt"
    fit(engine, Ramp(), [save_at_step_two("on_train_batch_end", path), lb.EMA(0.5)])
    check_resumed_ramp(engine, path)


def test_a_checkpoint_saved_on_an_exception_in_validation_holds_the_live_weights(tmp_path):
    saver = saving_on_exception(tmp_path, "failed")
    callbacks = [lb.EMA(0.5), saver, at("on_validation_batch_end", lambda *_: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        fit("single", Ramp(), callbacks, enable_checkpointing=True)
    assert_close(torch.load(tmp_path / "failed.ckpt")["state_dict"]["body.w"], filled(4), 0)


class CompiledRamp(Ramp):
    def __init__(self, batches):
        super().__init__(batches)
        self.body = torch.compile(self.body, backend="eager")


@pytest.mark.parametrize(("first", "second"), [(CompiledRamp, Ramp), (Ramp, CompiledRamp)])
def test_the_state_moves_between_a_compiled_and_a_plain_model(first, second):
    saved, ema = lb.EMA(0.5), lb.EMA(0.5)
    before, after = first(2), second(2)
    fit("single", before, [saved])
    next(after.parameters()).data.fill_(2)  # the keys of the weights themselves differ, which is Lightning's affair
    ema.load_state_dict(saved.state_dict())
    fit("single", after, [ema])
    assert_close(before.seen["validate"] + after.seen["validate"], [filled(1.25), filled(3.0625)], 0)


@on_engines("fsdp1")
def test_names_have_no_wrapper_parts(engine):
    ema, model = lb.EMA(0.5), Ramp()
    fit(engine, model, [ema], strategy_options={"activation_checkpointing_policy": {type(model.body)}})
    assert "_checkpoint_wrapped_module" in repr(model)
    assert_close(saved_average(ema), {"body.w": filled(3.0625)}, 0)


@on_engines("single", "fsdp1", "zero2")
def test_a_checkpoint_without_the_state_starts_afresh_with_a_warning(engine, tmp_path):
    fit(engine, Ramp(), [save_at_step_two("on_train_batch_end", tmp_path / "plain.ckpt")])
    ema = lb.EMA(0.5, start_step=1)
    with logged_messages() as messages:
        fit(engine, Ramp(), [ema, lb.GradientClip(100)], ckpt_path=tmp_path / "plain.ckpt")
    assert_close(saved_average(ema)["body.w"], filled(3.25), 0)
    assert ["afresh" in message for message in messages] == ([True, True] if rank() == 0 else [])


@on_engines("single", "ddp", "zero3")
def test_the_state_of_another_model_is_refused_by_name(engine):
    saved, ema, model = lb.EMA(), lb.EMA(), ThreeFour()
    fit(engine, Ramp(), [saved])
    ema.load_state_dict(saved.state_dict())
    with pytest.raises(lb.CheckpointError, match=r"body.w has the shape \(5,\), but \(2,\) in the model"):
        fit(engine, model, [ema])
    assert not model.seen["train"]
    assert_close(saved_average(ema), saved_average(saved), 0)


@on_engines("ddp")
def test_values_that_rank_zero_lacks_fail_on_every_rank(engine):
    saved, ema = lb.EMA(), lb.EMA()
    fit(engine, Ramp(), [saved])
    state = saved.state_dict()
    state["average"]["tensors"].clear()
    ema.load_state_dict(state)
    with pytest.raises(lb.CheckpointError, match=r"lacks the values of 'body.w'"):
        fit(engine, Ramp(), [ema])


@pytest.mark.parametrize("kind", [lb.EMA, lb.GradientClip])
def test_newer_foreign_and_damaged_states_are_refused_and_change_nothing(kind):
    callback = kind()
    fit("single", Ramp(), [callback])
    good = callback.state_dict()
    faults = [({**good, "format_version": 99}, "version 99.*Upgrade"), ({"decay": 0.9}, "Ballast did not write it")]
    faults += [({**good, field: "x" if field != "rule" else 1}, f"damaged: '{field}'") for field in list(good)[1:]]
    for state, message in faults:
        with pytest.raises(lb.CheckpointError, match=message):
            callback.load_state_dict(state)
        assert repr(callback.state_dict()) == repr(good)


@on_engines("single", "fsdp2")
def test_a_state_can_be_loaded_in_the_middle_of_a_run(engine):
    ema, kept = lb.EMA(0.5), []

    def rewind(trainer, module):
        if trainer.global_step == 1:
            kept.append(copy.deepcopy(ema.state_dict()))
        if trainer.global_step == 3:
            ema.load_state_dict(kept[0])

    fit(engine, Ramp(), [ema, at("on_train_batch_end", rewind)])
    assert_close(saved_average(ema)["body.w"], filled((0.5 + 4) / 2), 0)


def test_a_changed_window_keeps_the_newest_history_and_a_changed_rule_starts_afresh():
    def next_threshold(rule):
        callback, metrics = lb.GradientClip(rule), Metrics()
        callback.load_state_dict(saved.state_dict())
        fit("single", ThreeFour(), [callback], logger=metrics)
        return metrics["max_grad_norm"][0]

    saved = lb.GradientClip(AdaptiveNorm(1, 0, initial=8))
    fit("single", ThreeFour(2), [saved])
    assert next_threshold(AdaptiveNorm(1, 0, window=2)) == 5
    assert next_threshold(AdaptiveNorm(1, 0, window=5000)) == 6
    with logged_messages() as messages:
        assert next_threshold(2.0) == 2
    assert "starts afresh" in messages[0]


@on_engines("single", "ddp")
def test_a_checkpoint_of_format_version_1_resumes(engine):
    """Written at step 2 of `Linear([-0.5] * 5)`, with these callbacks."""
    model, ema, metrics = Linear([-0.5] * 5), lb.EMA(0.5), Metrics()
    fit(engine, model, [ema, lb.GradientClip()], ckpt_path=FIXTURES / "format-1.ckpt", logger=metrics)
    assert_close(model.seen["validate"], [filled(3.0625 / 2)], 0)
    history = torch.tensor([1, 1.25**0.5, 1.25**0.5])
    assert metrics["max_grad_norm"][0] == pytest.approx(1.5 * history.mean() + 2 * history.std(correction=0))
