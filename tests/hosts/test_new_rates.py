"""A resume keeps the checkpoint's learning rate, and says so if the user has configured another."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler

import lightning_ballast as lb
from tests.support import ROOT
from tests.support.leaving_out import usually
from tests.support.regression import PROBE, Regression, mlp
from tests.support.running import ENGINES, fit, leftovers, logged_messages, make_trainer, on_engines, rank

SCHEDULERS = {
    "none": None,
    "chained": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "warm-up": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 16),
    "plateau": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=9),
    "cycle": lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, rate, total_steps=20),
}


class Job(Regression):
    def __init__(self, lr=0.01, scheduler="none", *, leaves_notes=True, **options):
        super().__init__(**{"batches": 3} | options)
        self.lr, self.make_scheduler, self.leaves_notes = lr, SCHEDULERS[scheduler], leaves_notes

    def training_step(self, *_):
        self.log("loss", loss := self.loss())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer, self.lr), "interval": "step", "monitor": "loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def on_save_checkpoint(self, checkpoint):
        if not self.leaves_notes:
            checkpoint["ballast_run"] = None


def with_the_manuals_way_out(model):
    page = (ROOT / "docs" / "reference" / "engines.md").read_text()
    exec(re.search(r"def on_train_start.*?(?=```)", page, re.DOTALL)[0], found := {})
    model.on_train_start = found["on_train_start"].__get__(model)
    return model


def go_on(engine, model, folder, epoch, callbacks=()):
    """Trains that epoch from the checkpoint of the one before. It returns the last rate, and the warnings."""
    start = folder / f"{epoch - 1}.ckpt" if epoch else None
    with logged_messages() as messages:
        trainer = fit(engine, model, [lb.StepTimer(), *callbacks], ckpt_path=start, max_epochs=epoch + 1)
    trainer.save_checkpoint(folder / f"{epoch}.ckpt")
    assert not leftovers(trainer)
    return trainer.optimizers[0].param_groups[0]["lr"], [each for each in messages if "now configured" in each]


@on_engines(*usually(ENGINES, "single", "fsdp1", "fsdp2", "zero0", "zero2"))
def test_a_new_rate_is_warned_of_until_the_way_out_is_taken(engine, tmp_path):
    go_on(engine, Job(0.01, "chained"), tmp_path, 0)
    rate, warnings = go_on(engine, Job(0.001, "chained"), tmp_path, 1)
    assert rate == pytest.approx(0.01 / 2**6)
    assert [bool(re.search(r"as 0\.001,.* with 0\.01 .*on_train_start", each)) for each in warnings] == [True] * (
        rank() == 0
    )
    rate, warnings = go_on(engine, with_the_manuals_way_out(Job(0.001, "chained")), tmp_path, 2)
    assert (rate, warnings) == (pytest.approx(0.001 / 2**9), [])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_only_a_change_by_the_user_is_warned_of_and_at_each_resume(scheduler, tmp_path):
    counts = [
        len(go_on("single", Job(lr, scheduler), tmp_path, epoch)[1])
        for epoch, lr in enumerate([0.01, 0.01, 0.002, 0.002, 0.01])
    ]
    assert counts == [0, 0, 1, 1, 0]


@pytest.mark.parametrize(("scheduler", "factor"), [("none", 1), ("warm-up", 10 / 16)])
def test_the_way_out_may_stay_in_place(scheduler, factor, tmp_path):
    go_on("single", Job(0.01, scheduler), tmp_path, 0)
    for epoch in (1, 2):
        rate, warnings = go_on("single", with_the_manuals_way_out(Job(0.002, scheduler)), tmp_path, epoch)
        assert not warnings
    assert rate == pytest.approx(0.002 * factor)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_checkpoint_without_notes(scheduler, tmp_path):
    go_on("single", Job(0.01, scheduler, leaves_notes=False), tmp_path, 0)
    assert not go_on("single", Job(0.01, scheduler), tmp_path, 1)[1]
    assert len(go_on("single", Job(0.002, scheduler), tmp_path, 1)[1]) == (scheduler != "plateau")


@pytest.mark.parametrize("leaves_notes", [True, False])
def test_a_warm_up_by_hand_takes_the_new_rate_up_by_itself(leaves_notes, tmp_path):
    class ByHand(Job):
        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.step(closure=closure)
            optimizer.param_groups[0]["lr"] = self.lr * (self.global_step + 1) / 100

    go_on("single", ByHand(0.01, leaves_notes=leaves_notes), tmp_path, 0)
    assert go_on("single", ByHand(0.002), tmp_path, 1) == (pytest.approx(0.002 * 6 / 100), [])


@pytest.mark.parametrize("rate", ["auto", (0.1, 0.2), torch.ones(2)], ids=["text", "pair", "vector"])
def test_a_rate_that_is_not_one_number_is_left_alone(rate, tmp_path):
    class OwnRule(torch.optim.Optimizer):
        def step(self, closure):
            return closure()

    for start, epochs in ((None, 1), (tmp_path / "saved.ckpt", 2)):
        model = Regression(optimizer=lambda parameters: OwnRule(parameters, {"lr": rate}), batches=2)
        trainer = fit("single", model, [lb.StepTimer()], ckpt_path=start, max_epochs=epochs)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert trainer.global_step == 4


def test_a_rollbacks_cut_is_no_new_rate(tmp_path):
    for epoch in (0, 1):
        rollback = lb.SpikeRollback(100, snapshot_every=2, confirm_steps=0, lr_factor=0.1)
        assert go_on("single", Job(batches=7, faults={5: 1e3}), tmp_path, epoch, [rollback]) == (0.01, [])
    assert rollback.state_dict()["counts"]["rollbacks"] == 1


def test_the_tuners_rate_is_no_new_rate(tmp_path):
    model, trainer = (
        Job(0.005, "plateau", batches=20),
        make_trainer("single", [lb.StepTimer()], default_root_dir=tmp_path),
    )
    Tuner(trainer).lr_find(model, num_training=20)
    assert model.lr != 0.005
    trainer.fit(model)
    trainer.save_checkpoint(tmp_path / "0.ckpt")
    counts = [len(go_on("single", Job(lr, "plateau", batches=20), tmp_path, 1)[1]) for lr in (0.005, model.lr, 0.002)]
    assert counts == [0, 0, 1]


def test_nor_is_that_of_the_finder(tmp_path):
    model = Job(0.005, batches=20)
    assert not go_on("single", model, tmp_path, 0, [LearningRateFinder(num_training_steps=20)])[1]
    assert model.lr != 0.005
    assert not go_on("single", Job(0.005, batches=20), tmp_path, 1)[1]


@pytest.mark.parametrize(
    ("lr", "takes_the_way_out", "warnings"), [(0.01, False, 0), (0.002, False, 1), (0.002, True, 0)]
)
def test_in_a_loop(lr, takes_the_way_out, warnings, tmp_path):
    def train(lr, start):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
        with lb.Loop(model, optimizer, [lb.GradientClip()], state={"rate": scheduler}, log_folder=tmp_path) as loop:
            loop.load(start)
            if takes_the_way_out and start:
                optimizer.param_groups[0]["lr"] = lr / 4
            for _ in range(2):
                with loop.step():
                    loop.backward(model(PROBE).sum())
                scheduler.step()
            loop.save(tmp_path / "last")
        return optimizer.param_groups[0]["lr"]

    train(0.01, None)
    with logged_messages() as messages:
        assert train(lr, tmp_path / "last") == (lr if takes_the_way_out else 0.01) / 16
    assert sum("now configured" in message and "after `loop.load`" in message for message in messages) == warnings
