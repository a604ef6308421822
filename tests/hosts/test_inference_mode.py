"""Evaluation on ranks under which `validate`, `test` and `predict` run in inference mode, as they do under NCCL.

The validation inside `fit` never does, on any backend.
"""

# ruff: noqa: F401
import pytest
import torch

import lightning_ballast as lb
from tests.callbacks.averaging.test_ema_evaluation import (
    test_a_fresh_trainer_uses_the_average_of_a_checkpoint,
    test_a_weights_only_checkpoint_is_evaluated_as_it_is_with_one_warning,
    test_after_ddp_one_rank_can_use_the_average_alone,
    test_every_stage_uses_the_average_after_fit,
    test_fit_after_an_evaluation_of_a_checkpoint,
    test_rank_0_exports_alone_after_a_test_from_a_checkpoint,
)
from tests.strategy.test_adapter_contract import test_shards_outside_fit
from tests.support import plain_recovery
from tests.support.everything import STUDENT, TaughtNet, every_callback
from tests.support.models import Net, Ramp
from tests.support.running import assert_close, at, fit, full_weights, leftovers, make_trainer, on_engines

pytestmark = pytest.mark.inference_mode


@on_engines()
def test_inference_mode_is_on_for_every_engine_but_fsdp1(engine):
    modes = []
    look = at("on_test_batch_start", lambda *_: modes.append(torch.is_inference_mode_enabled()))
    make_trainer(engine, [look]).test(Ramp(), verbose=False)
    assert modes == [engine != "fsdp1"]


@on_engines("single", "ddp", "fsdp2", "tp", "zero0", "zero1", "zero2", "zero3")
def test_all_callbacks_evaluate_after_fit_and_the_average_is_usable_afterwards(engine, tmp_path):
    model, expected = (
        TaughtNet(4),
        plain_recovery.train(4, frozen=lambda step: ["net.blocks.0"] * (step < 2), clip=True),
    )
    callbacks = every_callback(freeze=2, rollback={}, posthoc={"folder": tmp_path, "snapshot_every": 2})
    trainer = fit(engine, model, callbacks)
    trainer.validate(model, verbose=False)
    assert not leftovers(trainer)
    assert_close(model.seen["validate"], [expected.output(averaged=True)] * 2)
    callbacks[0].copy_to()
    with torch.inference_mode():
        assert_close(model.eval().probe(), expected.output(averaged=True))


@on_engines("single", "ddp", "tp", "zero2", "zero3")
def test_a_thaw_right_after_the_user_has_sampled_in_inference_mode(engine):
    def sample(trainer, module):
        with ema.averaged(), torch.inference_mode():
            module.eval().probe()
        module.train()

    ema = lb.EMA(0.5)
    callbacks = [ema, lb.LayerFreezer({"net.blocks.0": 2}), at("on_train_batch_end", sample)]
    expected = plain_recovery.train(4, frozen=lambda step: ["net.blocks.0"] * (step < 2))
    assert_close(full_weights(fit(engine, Net(4), callbacks)), expected.weights)
