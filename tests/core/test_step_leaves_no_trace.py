"""What a step borrows, patches or switches off for speed makes no difference to the code around it."""

import gc
import weakref

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import StepLR

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression
from tests.support.releases import DEVICE
from tests.support.running import assert_close, at, fit, full_weights, saved_average


class TakingTheScaler(torch.optim.SGD):
    """Like apex's optimizers, it is handed the loss scaler because of its signature."""

    _step_supports_amp_scaling = True

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)

    def step(self, closure=None, grad_scaler=None):
        grad_scaler.unscale_(self)
        return super().step(closure)


def test_a_loss_scaler_sees_the_signature_of_the_optimizers_step():
    def weights(*callbacks):
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=8.0))
        return full_weights(fit("single", Regression(optimizer=TakingTheScaler), callbacks, plugins=[plugin]))

    assert_close(weights(lb.NonFiniteGuard()), weights(), 0)


def test_a_second_scheduler_may_be_made_inside_a_step():
    class Rescheduled(Regression):
        def training_step(self, *_):
            if self.batch_number == 4:
                StepLR(self.trainer.optimizers[0], 1, gamma=0).step()
            return self.loss()

        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [StepLR(optimizer, 100)]

    trainer = fit("single", Rescheduled(), [lb.NonFiniteGuard()])
    assert_close(full_weights(trainer), PlainRun().train(range(4)).weights)


def test_a_callback_works_again_after_a_run_that_was_never_ended():
    def fail(*_):
        raise OSError("The disk is full.")

    clip, ema, model = lb.GradientClip(), lb.EMA(0.5), Regression()
    with pytest.raises(OSError, match="The disk is full"):
        fit("single", model, [at("on_fit_start", fail), at("on_exception", fail), clip, ema])
    fit("single", Regression(), [ema])
    clip.teardown(model.trainer, model, "fit")  # Later tests share this process.
    assert_close(saved_average(ema), PlainRun().train(range(8)).average)


def test_a_step_is_judged_by_the_loss_that_its_backward_had():
    class ResettingItsLoss(Regression):
        def training_step(self, *_):
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss().double())
            loss.detach().zero_()
            self.optimizers().step()

    model = ResettingItsLoss(faults={4: 1e3})
    model.automatic_optimization = False
    trainer = fit("single", model, [lb.SpikeRollback(100, snapshot_every=2, confirm_steps=0)])
    assert_close(full_weights(trainer), PlainRun().train([0, 1, 2, 3, 5, 6, 7]).weights)


def test_a_measured_vector_is_a_copy_on_one_rank_too():
    class Counting(lb.StepCallback):
        def __init__(self):
            self.counts, self.totals = torch.zeros(2, dtype=torch.float64, device=DEVICE), []

        def measure(self, step):
            return {"counts": self.counts.add_(1)}

        def after_update(self, step):
            self.counts.zero_()
            self.totals.append(step.vectors["counts"].tolist())

    fit("single", Regression(batches=2), [counting := Counting()])
    assert counting.totals == [[1, 1], [1, 1]]


def test_a_batch_is_freed_with_no_help_from_the_garbage_collector():
    class Watching(Regression):
        def train_dataloader(self):
            return (torch.zeros(1) for _ in range(8))

        def training_step(self, batch, _):
            alive.append(sum(each() is not None for each in earlier))
            earlier.append(weakref.ref(batch))
            return self.loss()

    earlier, alive = [], []
    gc.disable()
    try:
        fit("single", Watching(), [lb.EMA(), lb.NonFiniteGuard()])
    finally:
        gc.enable()
    assert alive == [0] * 8
