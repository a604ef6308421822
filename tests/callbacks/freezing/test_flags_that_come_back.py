"""What is frozen stays frozen when other code switches it on again, as peft's `disable_adapter()` does."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import lightning_ballast as lb
from tests.support.regression import PROBE, PlainRun, Regression, mlp
from tests.support.running import assert_close, at, fit, full_weights, logged_messages, on_engines, rank

FIRST = "body.net.base_model.model.0"


def with_adapters():
    return get_peft_model(mlp(), LoraConfig(target_modules=["0", "2"], r=4, init_lora_weights=False))


@pytest.mark.parametrize("window", [4, -1])
@on_engines("single", "ddp", "fsdp2", "zero0", "zero2", "zero3")
def test_a_reference_pass_thaws_nothing(engine, window):
    class WithReference(Regression):
        def training_step(self, *_):
            with torch.no_grad(), self.body.net.disable_adapter():
                self(PROBE)
            return self.loss()

    plain = PlainRun(with_adapters)
    plain.train(range(8), lambda n: (window == -1 or n < window) and plain.model.get_submodule(FIRST).zero_grad())
    trainer = fit(engine, WithReference(with_adapters), [lb.LayerFreezer({FIRST: window})])
    assert_close(full_weights(trainer), plain.weights)


@pytest.mark.parametrize("window", [4, -1])
@on_engines()
def test_the_users_own_thaw_is_undone_with_one_warning(engine, window):
    plain = PlainRun()
    plain.train(range(8), lambda n: (window == -1 or n < window) and plain.model["body"].net[0].zero_grad())
    thaw = at("on_train_batch_end", lambda _, module: module.body.net[0].requires_grad_())
    with logged_messages() as messages:
        trainer = fit(engine, Regression(), [lb.LayerFreezer({"body.net.0": window}), thaw])
    assert_close(full_weights(trainer), plain.weights)
    assert sum("They stay frozen" in message for message in messages) == (rank() == 0)
