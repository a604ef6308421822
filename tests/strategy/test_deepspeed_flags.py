"""Under DeepSpeed, `requires_grad` that the user sets by hand means what it does in a plain loop, or is refused."""

from functools import partial

import pytest
import torch

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression, adamw
from tests.support.running import ZERO, assert_close, fit, full_weights, on_engines

OPTIMIZERS = {
    "adamw": adamw,
    "adamax": partial(torch.optim.Adamax, lr=0.01, eps=1e-4, weight_decay=0.1),
    "radam": partial(torch.optim.RAdam, lr=0.01, eps=1e-4, weight_decay=0.1),
}


class Toggling(Regression):
    def __init__(self, off, **options):
        super().__init__(batches=4, **options)
        self.off = off

    def on_train_batch_start(self, *_):
        self.body.net[0].requires_grad_(self.batch_number not in self.off)


def by_a_plain_loop(off, optimizer=adamw):
    plain = PlainRun(optimizer=optimizer)
    return plain.train(range(8), lambda number: number in off and plain.model.body.net[0].zero_grad()).weights


@pytest.mark.parametrize("off", [(0, 1), (2, 3, 4)], ids=["from-the-start", "across-the-resume"])
@on_engines(*ZERO)
def test_a_weight_that_is_switched_off_by_hand_stays_still(engine, off, tmp_path):
    fit(engine, Toggling(off), [lb.StepTimer()], limit_val_batches=0).save_checkpoint(tmp_path / "first")
    options = {"ckpt_path": tmp_path / "first", "max_epochs": 2, "limit_val_batches": 0}
    assert_close(full_weights(fit(engine, Toggling(off), [lb.StepTimer()], **options)), by_a_plain_loop(off))


@pytest.mark.parametrize("name", ["adamax", "radam"])
@on_engines("zero2")
def test_bias_correction_is_exact_for_adams_relatives(engine, name):
    trainer = fit(engine, Regression(optimizer=OPTIMIZERS[name]), [lb.LayerFreezer({"body.net.0": [1, 3]})])
    assert_close(full_weights(trainer), by_a_plain_loop((1, 2, 3), OPTIMIZERS[name]))


@on_engines("zero2")
def test_a_weight_that_is_off_for_a_part_of_a_step_is_stepped(engine):
    def trained(engine, **options):
        return full_weights(fit(engine, Toggling((1, 2)), [lb.StepTimer()], accumulate_grad_batches=2, **options))

    assert_close(trained(engine), trained("ddp", strategy_options={"find_unused_parameters": True}))


@on_engines(*ZERO)
def test_a_thaw_that_deepspeed_would_ignore_is_refused(engine):
    model = Toggling((0, 1))
    model.body.net[0].requires_grad_(False)
    model.configure_optimizers = lambda: adamw(model.parameters())
    if engine == "zero0":
        assert_close(full_weights(fit(engine, model, [lb.StepTimer()], max_epochs=2)), by_a_plain_loop((0, 1)))
        return
    with pytest.raises(lb.UnsupportedError, match=r"body\.net\.0\.weight.*never train them.*LayerFreezer"):
        fit(engine, model, [lb.StepTimer()])
    assert model.trainer.global_step == 2


@on_engines("zero0")
def test_stage_0_in_16_bit_takes_no_step_before_the_first(engine):
    trainer = fit(engine, Regression(batches=2), [lb.StepTimer()], precision="bf16-true")
    assert {int(state["step"]) for state in trainer.optimizers[0].optimizer.state.values()} == {2}
