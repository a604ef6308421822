"""DDP does not reduce a parameter that is thawed after it has started. With any callback on, Ballast does."""

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning

import lightning_ballast as lb
from tests.support.faulty import Backbone
from tests.support.models import Vector, filled
from tests.support.running import assert_close, at, fit, full_weights, logged_messages, on_engines, rank, saved_average


class Finetuned(Backbone):
    """As in many backbones, one part is never used."""

    def __init__(self, batches):
        super().__init__(batches)
        self.backbone.pooler = Vector(3, 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


@pytest.mark.parametrize("accumulate", [1, 2])
@on_engines("ddp")
def test_backbone_finetuning_equals_one_device(engine, accumulate):
    thawing = BackboneFinetuning(1, lambda _: 1, backbone_initial_lr=0.1, initial_denom_lr=1)
    with logged_messages() as messages:
        callbacks = [thawing, ema := lb.EMA(0.5), lb.ReplicaCheck(1)]
        trainer = fit(engine, Finetuned(2 * accumulate), callbacks, max_epochs=2, accumulate_grad_batches=accumulate)
    expected = {"backbone.w": filled(-0.4, 3), "backbone.pooler.w": filled(1, 3), "head.w": filled(-0.4, 3)}
    assert_close(full_weights(trainer), expected)
    assert_close(saved_average(ema)["backbone.w"], filled(-0.25, 3))
    assert [message.startswith("backbone.w began to train") for message in messages] == [True] * (rank() == 0)


@on_engines("ddp")
def test_an_overflow_in_one_ranks_thawed_gradient_skips_the_step_on_all(engine):
    model = Backbone(3)
    model.backbone.requires_grad_(False)

    def thaw(trainer, _):
        model.backbone.requires_grad_(True)
        if (trainer.global_step, rank()) == (1, 1):
            hook = model.backbone.w.register_hook(lambda gradient: (hook.remove(), gradient * torch.inf)[1])

    trainer = fit(engine, model, [lb.EMA(), at("on_train_batch_start", thaw)], loss_scale=4)
    assert_close(full_weights(trainer), {"backbone.w": filled(-0.4, 3), "head.w": filled(-0.2, 3)})
