"""Things that ordinary projects do around EMA and clipping."""

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

import lightning_ballast as lb
from tests.support.models import VOCABULARY, Net, Ramp, Vector, filled
from tests.support.running import assert_close, at, fit, logged_messages, make_trainer, on_engines, rank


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
    model, ema = Ramp(), lb.EMA(0.5)
    trainer = fit(engine, model, [ema])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer.test(model, ckpt_path=tmp_path / "last.ckpt", verbose=False)
    if rank() == 0:
        ema.copy_to()
    assert_close(model.body.w.data, filled(4 if rank() else 3.0625), 0)


@pytest.mark.parametrize(("exclude", "final", "warnings"), [((), 1, 1), ("temperature", 0.25, 0)])
def test_a_write_to_an_averaged_buffer_in_validation_is_undone_with_a_warning(exclude, final, warnings):
    model = Ramp()
    model.register_buffer("temperature", torch.ones(()))
    cool = at("on_validation_epoch_end", lambda _, module: module.temperature.mul_(0.5))
    with logged_messages() as messages:
        fit("single", model, [lb.EMA(0.5, exclude=exclude), cool], val_check_interval=2)
    assert model.temperature == final
    assert ["temperature were written to" in message for message in messages] == [True] * warnings


def test_a_buffer_that_grows_in_validation_does_not_cost_the_live_weights():
    model = Ramp()
    model.register_buffer("cache", torch.ones(2))
    fit("single", model, [lb.EMA(0.5), at("on_validation_epoch_end", lambda _, m: setattr(m, "cache", filled(7)))])
    assert_close([model.body.w.data, model.cache], [filled(4), filled(7)], 0)


def test_a_sparse_buffer_stays_live():
    model = Ramp()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    fit("single", model, [lb.EMA(0.5), lb.NonFiniteGuard(), lb.SpikeRollback()])
    assert_close(model.seen["validate"], [filled(3.0625)], 0)


def test_the_average_inside_the_users_own_autocast():
    model, ema = Ramp(), lb.EMA(0.5)
    fit("single", model, [ema])

    def output():
        return nn.functional.linear(torch.eye(5), model.body.w).float()

    with torch.autocast("cpu"):
        before = output()
        with ema.averaged():
            inside = output()
        assert_close([before, inside, output()], [filled(4), filled(3.0625), filled(4)], 0)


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


def test_a_parameter_that_joins_in_mid_run_is_an_error():
    def replace_body(trainer, module):
        if trainer.global_step == 2:
            module.body = Vector(5)
            trainer.strategy.setup_optimizers(trainer)

    with pytest.raises(lb.UnsupportedError, match=r"body.w joined the model.*configure_model"):
        fit("single", Ramp(), [lb.EMA(), at("on_train_batch_end", replace_body)])


def test_a_lazy_module_is_refused_with_the_way_out():
    model = Ramp()
    model.head = nn.LazyLinear(1)
    with pytest.raises(lb.UnsupportedError, match=r"head.weight, head.bias belong to a lazy module.*one forward"):
        make_trainer("single", [lb.GradientClip()]).fit(model)


def test_a_clipper_that_is_used_again_for_another_model_starts_afresh():
    clip, first, second = lb.GradientClip(), Ramp(), Ramp()
    fit("single", first, [clip])
    with logged_messages() as messages:
        fit("single", second, [clip])
    assert_close(second.body.w, first.body.w, 0)
    assert ["another model" in message for message in messages] == [True]
