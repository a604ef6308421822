"""Where the average is used, and that the live weights come back."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_ballast as lb
from lightning_ballast.cli import main
from lightning_ballast.shardwise import transfer
from tests.support import plain
from tests.support.models import VOCABULARY, Net, Network, Ramp, filled
from tests.support.running import (
    ALL_SETUPS,
    ZERO,
    assert_close,
    at,
    collectives_so_far,
    fit,
    full_weights,
    logged_messages,
    make_trainer,
    on_engines,
    rank,
    saved_average,
)


class Interrupted(Exception):
    pass


@on_engines(*ALL_SETUPS)
def test_validation_sees_the_average_and_training_the_live_weights(engine):
    model = Ramp()
    trainer = fit(engine, model, [lb.EMA(0.5)], val_check_interval=2, num_sanity_val_steps=1)
    assert_close(model.seen["validate"], [filled(0), filled(1.25), filled(3.0625)], 0)
    assert_close(model.seen["train"], [filled(step) for step in range(4)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@on_engines()
def test_validating_changes_neither_training_nor_the_average_by_a_bit(engine, precision):
    def run(**options):
        ema = lb.EMA(0.9)
        return full_weights(fit(engine, Net(4), [ema], precision=precision, **options)), saved_average(ema)

    assert_close(run(val_check_interval=1), run(limit_val_batches=0), 0)


@on_engines("ddp", "fsdp1", "zero2")
def test_tensors_larger_than_a_bucket(engine):
    model, ema, expected = Net(), lb.EMA(0.5), plain.train(6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "BUCKET_ELEMENTS", 16)
        trainer = fit(engine, model, [ema], val_check_interval=3)
        assert_close(saved_average(ema), expected.average)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))
    assert_close(full_weights(trainer), expected.weights)


@on_engines()
def test_the_live_weights_are_used_before_the_first_update(engine):
    model, ema = Ramp(), lb.EMA(0.5, start_step=100)
    trainer = fit(engine, model, [ema])
    ema.copy_to()
    assert_close(model.seen["validate"], [filled(4)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert ema.local_bytes == 0


@on_engines()
def test_every_stage_uses_the_average_after_fit(engine):
    model = Ramp()
    trainer = fit(engine, model, [lb.EMA(0.5)], limit_val_batches=1)
    trainer.test(model, verbose=False)
    trainer.validate(model, verbose=False)
    trainer.predict(model)
    assert_close([model.seen[stage][-1] for stage in ("test", "validate", "predict")], [filled(3.0625)] * 3, 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-mixed"])
@on_engines(*ZERO)
def test_deepspeed_validates_the_average_after_fit_in_16_bit(engine, precision):
    model, options = Ramp(), {"loss_scale": 2} if precision == "16-mixed" else {"precision": precision}
    trainer = fit(engine, model, [lb.EMA(0.5)], limit_val_batches=1, **options)
    trainer.validate(model, verbose=False)
    assert_close(model.seen["validate"], [filled(3.0625)] * 2, 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@on_engines()
def test_a_fresh_trainer_uses_the_average_of_a_checkpoint(engine, stage, tmp_path):
    path, options = tmp_path / "ramp.ckpt", {}
    fit(engine, Ramp(), [lb.EMA(0.5)]).save_checkpoint(path)
    if engine == "zero3":
        with pytest.raises(AttributeError, match=r"ZeRO-3 cannot load a checkpoint folder.*load_full_weights"):
            getattr(make_trainer(engine, [lb.EMA()]), stage)(Ramp(), ckpt_path=path)
        if rank() == 0:
            main(["export", str(path), str(tmp_path / "whole.ckpt")])
        torch.distributed.barrier()
        path, options = tmp_path / "whole.ckpt", {"load_full_weights": True}
    model, trainer = Ramp(), make_trainer(engine, [lb.EMA()], strategy_options=options)
    getattr(trainer, stage)(model, ckpt_path=path)
    assert_close(model.seen[stage], [filled(3.0625)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(3.0625 if engine == "zero3" else 4), 0)


@on_engines("single", "ddp", "fsdp2")
def test_a_weights_only_checkpoint_is_evaluated_as_it_is_with_one_warning(engine, tmp_path):
    model, saver = Ramp(), ModelCheckpoint(tmp_path, "{step}", save_weights_only=True, every_n_train_steps=3)
    ema = lb.EMA(0.5)
    fit(engine, model, [ema, saver], enable_checkpointing=True)
    with logged_messages() as messages:
        make_trainer(engine, [ema]).test(model, ckpt_path=tmp_path / "step=3.ckpt", verbose=False)
    assert_close(model.seen["test"], [filled(2.125)], 0)
    assert ["weights only" in message for message in messages] == ([True] if rank() == 0 else [])


def test_fit_after_an_evaluation_in_inference_mode(tmp_path):
    fit("single", Ramp(2), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "ramp.ckpt")
    model, ema = Ramp(2), lb.EMA(0.5)
    trainer = make_trainer("single", [ema])
    trainer.validate(model, ckpt_path=tmp_path / "ramp.ckpt", verbose=False)
    trainer.fit(model)
    assert_close(model.seen["validate"], [filled(1.25), filled(3.0625)], 0)


@on_engines("ddp", "fsdp2", "tp")
def test_fit_after_an_evaluation_of_a_checkpoint(engine, tmp_path):
    fit(engine, Ramp(2), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "ramp.ckpt")
    model = Ramp(2)
    # With or without callbacks, FSDP2 cannot train with the buffers that it has made in inference mode.
    trainer = make_trainer(engine, [lb.EMA(0.5)], inference_mode=engine != "fsdp2")
    trainer.validate(model, ckpt_path=tmp_path / "ramp.ckpt", verbose=False)
    trainer.fit(model)
    assert_close(model.seen["validate"], [filled(1.25), filled(3.0625)], 0)


@on_engines("fsdp2")
def test_a_prefetch_that_validation_did_not_use_does_not_reach_training(engine):
    class Prefetching(Net):
        def probe(self):
            first, second = self.net.blocks
            first.set_modules_to_forward_prefetch([second])
            return first(torch.ones(5, device=self.trainer.strategy.root_device))

    trainer = fit(engine, Prefetching(4), [lb.EMA(0.5)], val_check_interval=2)
    assert_close(full_weights(trainer), plain.train(4).weights)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@on_engines()
def test_an_exception_in_a_forward_gives_the_live_weights_back_with_no_collective(engine, precision):
    # Any callback spares stage 0 in 16-bit its first step on zero gradients.
    live = full_weights(fit(engine, Net(2), [lb.StepCallback()], precision=precision))
    marks, ema = [], lb.EMA(0.5)

    def sabotage(trainer, module):
        def fail(*_):
            marks.append(collectives_so_far())
            raise Interrupted

        module.net.blocks[1].down.register_forward_pre_hook(fail)

    after = at("on_exception", lambda *_: marks.append(collectives_so_far()))
    trainer = make_trainer(engine, [ema, at("on_validation_start", sabotage), after], precision=precision)
    model = Net(2)
    with pytest.raises(Interrupted):
        trainer.fit(model)
    assert marks[0] == marks[1]
    assert_close(full_weights(trainer), live, 0)
    assert_close(saved_average(ema), plain.train(2).average, 1e-5 if precision == "32-true" else 0.03)


@on_engines("ddp", "zero2")
def test_a_rank_that_fails_alone_has_its_live_weights(engine):
    """Rank 0 is inside the block all the while, so rank 1 cannot have had its help."""
    model, ema = Ramp(), lb.EMA(0.5, after_fit="live")

    def fail_on_one_rank(trainer, module):
        try:
            with ema.averaged():
                if rank() == 1:
                    raise Interrupted
                torch.distributed.barrier()
        except Interrupted:
            assert_close(module.body.w.data, filled(4), 0)
            torch.distributed.barrier()

    trainer = fit(engine, model, [ema, at("on_train_end", fail_on_one_rank)])
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@on_engines()
def test_the_context_manager_works_in_a_hook_that_runs_before_ballasts_own(engine):
    outputs, ema = [], lb.EMA(0.5)

    def sample(trainer, module):
        with ema.averaged(), ema.averaged(module):
            outputs.append(full_weights(trainer)["body.w"])

    model = Ramp()
    fit(engine, model, [at("on_train_batch_end", sample), ema])
    assert_close(outputs, [filled(value) for value in (0.5, 1.25, 2.125, 3.0625)], 0)
    assert_close(model.seen["train"], [filled(step) for step in range(4)], 0)


@on_engines()
def test_the_context_manager_and_copy_to_after_fit(engine):
    model, ema, expected = Net(), lb.EMA(0.5, after_fit="live"), plain.train(6)
    averaged = {name: expected.average.get(name, live) for name, live in expected.weights.items()}
    trainer = fit(engine, model, [ema])
    if engine in ("zero1", "zero2"):
        model._apply(torch.clone)  # as Lightning's move to the CPU does after a run on GPUs
    with pytest.raises(Interrupted), ema.averaged():
        assert_close(full_weights(trainer), averaged)
        raise Interrupted
    assert_close(full_weights(trainer), expected.weights)

    unsharded = torch.nn.ModuleDict({"net": Network()}).eval()
    ema.copy_to(unsharded)
    assert_close(unsharded["net"](torch.arange(VOCABULARY)), expected.output(averaged=True))
    ema.copy_to()
    assert_close(full_weights(trainer), averaged)


@pytest.mark.parametrize("placement", ["sharded", "rank0"])
@on_engines("ddp")
def test_after_ddp_one_rank_can_use_the_average_alone(engine, placement):
    model, ema = Ramp(), lb.EMA(0.5, placement=placement)
    fit(engine, model, [ema])
    if rank() == 0:
        make_trainer("single", [ema]).test(model, verbose=False)
        ema.copy_to(model)
        assert_close([model.seen["test"][0], model.body.w.data], [filled(3.0625)] * 2, 0)


@on_engines("zero2")
def test_one_rank_cannot_use_a_sharded_average_alone(engine):
    model, ema = Ramp(), lb.EMA(0.5)
    fit(engine, model, [ema])
    with pytest.raises(lb.UnsupportedError, match=r"spread over 2 ranks, but this Trainer has 1.*ckpt_path"):
        make_trainer("single", [ema]).test(model, verbose=False)


class AveragedInStep(Ramp):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        with self.trainer.callbacks[0].averaged(), torch.no_grad():
            self.seen["test"].append(self().clone())
        return loss


@on_engines()
def test_the_average_inside_a_training_step_is_right_or_refused(engine):
    model = AveragedInStep()
    if engine in ("fsdp1", "fsdp2", "zero3"):
        with pytest.raises(lb.UnsupportedError, match=r"inside `training_step`.*on_train_batch_end"):
            fit(engine, model, [lb.EMA(0.5)])
        return
    trainer = fit(engine, model, [lb.EMA(0.5)])
    assert_close(model.seen["test"], [filled(value) for value in (0, 0.5, 1.25, 2.125)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


def test_a_trainer_cannot_start_inside_the_context():
    model, ema = Ramp(), lb.EMA(0.5, after_fit="live")
    trainer = fit("single", model, [ema])
    with ema.averaged():
        with pytest.raises(lb.UnsupportedError, match="evaluates with the average by itself"):
            trainer.test(model)
        assert_close(model.body.w.data, filled(3.0625), 0)
    assert_close(model.body.w.data, filled(4), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda callbacks: pickle.loads(pickle.dumps(callbacks))])
def test_callbacks_can_be_copied_before_during_and_after_a_run(duplicate):
    callbacks, during = duplicate([lb.EMA(0.5), lb.GradientClip()]), []
    model = Ramp(2)
    fit("single", model, [*callbacks, at("on_train_end", lambda *_: during.extend(duplicate(callbacks)))])
    for copied in (during, duplicate(callbacks)):
        assert_close(saved_average(copied[0]), saved_average(callbacks[0]), 0)
        assert_close(copied[1].state_dict()["optimizers"][0]["steps"], 2, 0)


@on_engines("single", "ddp", "fsdp2", "zero3")
def test_a_copy_to_another_model_brings_along_what_is_not_averaged(engine):
    model, ema = Net(2), lb.EMA(0.5, buffers="copy", exclude="net.blocks.0")
    fit(engine, model, [ema])
    fresh = Net().eval()
    fresh.net.tokens.shift.data.zero_()
    ema.copy_to(fresh)
    assert fresh.net.tokens.forwards == 2
    assert_close(fresh.net(torch.arange(VOCABULARY)), model.seen["validate"][0])


@on_engines("ddp")
def test_rank_0_exports_alone_after_a_test_from_a_checkpoint(engine, tmp_path):
    model, ema = Ramp(), lb.EMA(0.5, after_fit="live")
    trainer = fit(engine, model, [ema])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer.test(model, ckpt_path=tmp_path / "last.ckpt", verbose=False)
    if rank() == 0:
        ema.copy_to()
    assert_close(model.body.w.data, filled(4 if rank() else 3.0625), 0)


def test_the_average_inside_the_users_own_autocast():
    model, ema = Ramp(), lb.EMA(0.5, after_fit="live")
    fit("single", model, [ema])

    def output():
        return nn.functional.linear(torch.eye(5), model.body.w).float()

    with torch.autocast("cpu"):
        before = output()
        with ema.averaged():
            inside = output()
        assert_close([before, inside, output()], [filled(4), filled(3.0625), filled(4)], 0)
