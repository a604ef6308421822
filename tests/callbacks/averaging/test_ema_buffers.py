"""Buffers that change, grow or are sparse, beside an average."""

import pytest
import torch

import lightning_ballast as lb
from tests.support.models import Ramp, filled
from tests.support.running import assert_close, at, fit, full_weights, logged_messages, on_engines, saved_average


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_buffer_that_only_validation_writes_to_is_as_without_an_average(engine):
    model, ema, seen = Ramp(), lb.EMA(0.5), []
    model.register_buffer("temperature", torch.ones(()))
    look = at("on_validation_start", lambda _, module: seen.append(module.temperature.item()))
    cool = at("on_validation_epoch_end", lambda _, module: module.temperature.mul_(0.5))
    with logged_messages() as messages:
        fit(engine, model, [ema, look, cool], val_check_interval=1)
    assert [*seen, model.temperature, saved_average(ema)["temperature"]] == [1, 0.5, 0.25, 0.125, 0.0625, 0.0625]
    assert not messages


@pytest.mark.parametrize(("exclude", "final", "warnings"), [((), 5, 1), ("level", 1.75, 0)])
def test_a_write_to_a_buffer_that_training_moves_too_is_undone_with_a_warning(exclude, final, warnings):
    model = Ramp()
    model.register_buffer("level", torch.ones(()))
    rise = at("on_after_backward", lambda _, module: module.level.add_(1))
    halve = at("on_validation_epoch_end", lambda _, module: module.level.mul_(0.5))
    with logged_messages() as messages:
        fit("single", model, [lb.EMA(0.5, exclude=exclude, after_fit="live"), rise, halve], val_check_interval=2)
    assert model.level == final
    assert ["level were written to" in message for message in messages] == [True] * warnings


def test_a_buffer_that_grows_in_validation_does_not_cost_the_live_weights():
    model = Ramp()
    model.register_buffer("cache", torch.ones(2))
    grow = at("on_validation_epoch_end", lambda _, module: setattr(module, "cache", filled(7)))
    trainer = fit("single", model, [lb.EMA(0.5), grow])
    assert_close([full_weights(trainer)["body.w"], model.cache], [filled(4), filled(7)], 0)


def test_a_sparse_buffer_stays_live():
    model = Ramp()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    fit("single", model, [lb.EMA(0.5), lb.NonFiniteGuard(), lb.SpikeRollback()])
    assert_close(model.seen["validate"], [filled(3.0625)], 0)
