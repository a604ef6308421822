"""With any callback on, DeepSpeed accumulates as DDP and a plain loop do."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression
from tests.support.releases import is_before
from tests.support.running import (
    ZERO,
    assert_close,
    fit,
    full_weights,
    leftovers,
    logged_messages,
    make_trainer,
    on_engines,
    rank,
)

TWO_EPOCHS = [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9]]
"""The batches of each step, with five batches in an epoch."""
OPTIONS = {"accumulate_grad_batches": 3, "max_epochs": 2, "limit_val_batches": 0}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


class Job(Regression):
    def __init__(self, batches=5):
        super().__init__(optimizer=sgd, batches=batches)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]


def by_a_plain_loop(steps, divisor=3):
    plain = PlainRun(optimizer=sgd)
    for numbers in steps:
        plain.model.zero_grad()
        for number in numbers:
            plain.backward(number)
        for parameter in plain.model.parameters():
            parameter.grad /= divisor
        plain.optimizer.step()
        plain.optimizer.param_groups[0]["lr"] /= 2
    return plain.weights


def saving_each_step(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


@on_engines("ddp", *ZERO, "zero2-offload", "zero3-offload")
def test_an_epochs_short_last_step_is_taken_and_a_resume_agrees(engine, tmp_path):
    with logged_messages() as messages:
        whole = fit(engine, Job(), [lb.StepTimer(), saving_each_step(tmp_path)], enable_checkpointing=True, **OPTIONS)
        assert_close(full_weights(whole), by_a_plain_loop(TWO_EPOCHS))
        resumed = fit(engine, Job(), [lb.StepTimer()], ckpt_path=tmp_path / "step=3.ckpt", **OPTIONS)
    assert_close(full_weights(resumed), full_weights(whole), 0)
    assert whole.global_step == resumed.global_step == whole.estimated_stepping_batches == 4
    assert not leftovers(resumed)
    assert not [message for message in messages if "divided" in message or "learning rate" in message]


@on_engines("zero1", "zero2", "zero3")
def test_an_exact_resume_from_the_short_step(engine, tmp_path):
    whole = fit(engine, Job(), [lb.ExactResume(), saving_each_step(tmp_path)], enable_checkpointing=True, **OPTIONS)
    resumed = fit(engine, Job(), [lb.ExactResume()], ckpt_path=tmp_path / "step=2.ckpt", **OPTIONS)
    assert_close(full_weights(resumed), full_weights(whole), 0)
    assert_close(full_weights(resumed), by_a_plain_loop(TWO_EPOCHS))


@on_engines("zero1", "zero2")
def test_an_accumulation_that_begins_after_the_start(engine):
    model = Job(3)
    model.on_train_epoch_start = lambda: setattr(model.trainer, "accumulate_grad_batches", 3)
    trainer = fit(engine, model, [lb.StepTimer()], **OPTIONS | {"accumulate_grad_batches": 1})
    assert_close(full_weights(trainer), by_a_plain_loop([[0, 1, 2], [3, 4, 5]]))


class Stream:
    def __iter__(self):
        return iter(range(5))


class Overstated(Stream):
    def __len__(self):
        return 6


@pytest.mark.parametrize(
    ("data", "steps"), [(Stream, TWO_EPOCHS), (Overstated, TWO_EPOCHS[::2])], ids=["no-length", "overstated"]
)
@on_engines("ddp", *ZERO, "zero2-offload")
def test_a_stream(engine, data, steps):
    """Lightning cannot know the last batch of a stream that ends early, so that step is lost on every engine."""
    model = Job()
    model.train_dataloader = data
    trainer = fit(engine, model, [lb.StepTimer()], **OPTIONS)
    assert trainer.global_step == len(steps)
    assert_close(full_weights(trainer), by_a_plain_loop(steps))


@on_engines("zero1-fp32-accumulation", "zero2-fp32-accumulation")
def test_an_unfinished_step_leaves_nothing_in_fp32_sums(engine):
    model = Job()
    model.train_dataloader = Overstated
    trainer = fit(engine, model, [lb.StepTimer()], precision="bf16-true", **OPTIONS)
    assert_close(full_weights(trainer), by_a_plain_loop(TWO_EPOCHS[::2]), 0.003)


@on_engines(*ZERO, "zero2-offload")
def test_accumulation_by_hand_that_throws_a_backward_away(engine):
    class ByHand(Job):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss() / 3)
            if self.batch_number == 5:
                self.optimizers().zero_grad()
            if batch_idx in (2, 4):
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.lr_schedulers().step()

    model = ByHand()
    model.automatic_optimization = False
    if engine == "zero2-offload" and is_before("deepspeed", "0.20"):
        with pytest.raises(lb.UnsupportedError, match="several calls of `manual_backward`"):
            fit(engine, model, [lb.StepTimer()])
        return
    trainer = fit(engine, model, [lb.StepTimer()], **OPTIONS | {"accumulate_grad_batches": 1})
    assert_close(full_weights(trainer), by_a_plain_loop([[0, 1, 2], [3, 4], [6, 7], [8, 9]]))


@on_engines("zero2")
def test_lightning_still_refuses_a_batch_without_a_loss(engine):
    model = Job()
    model.training_step = lambda *_: None
    trainer = make_trainer(engine, [lb.StepTimer()], **OPTIONS)
    with pytest.raises((RuntimeError, MisconfigurationException), match=r"returning .?None"):
        trainer.fit(model)
    assert not leftovers(trainer)


def resumed_and_saved(engine, callback, start, end, epochs):
    """Returns the weights, and whether this rank has been told of the scale just as often as it should."""
    with logged_messages() as messages:
        trainer = fit(engine, Job(3), [callback], ckpt_path=start, **OPTIONS | {"max_epochs": epochs})
    trainer.save_checkpoint(end)
    assert sum("stay 1/3 of DDP's" in message for message in messages) == (rank() == 0)
    return full_weights(trainer)


STEPS_OF_THREE = [range(start, start + 3) for start in range(0, 12, 3)]


@on_engines("zero0", "zero2", "zero3")
def test_a_run_that_was_saved_uncorrected_keeps_its_scale_for_good(engine, tmp_path):
    fit(engine, Job(3), **OPTIONS | {"max_epochs": 1}).save_checkpoint(tmp_path / "1")
    resumed_and_saved(engine, lb.StepTimer(), tmp_path / "1", tmp_path / "2", 2)
    resumed_and_saved(engine, lb.ExactResume(), tmp_path / "2", tmp_path / "3", 3)
    weights = resumed_and_saved("ddp", lb.ExactResume(), tmp_path / "3", tmp_path / "4", 4)
    assert_close(weights, by_a_plain_loop(STEPS_OF_THREE, divisor=9))


@on_engines("zero2")
def test_so_it_does_if_it_moves_to_another_engine_at_once(engine, tmp_path):
    fit(engine, Job(3), **OPTIONS).save_checkpoint(tmp_path / "2")
    weights = resumed_and_saved("ddp", lb.ExactResume(), tmp_path / "2", tmp_path / "4", 4)
    assert_close(weights, by_a_plain_loop(STEPS_OF_THREE, divisor=9))


@on_engines("zero2")
def test_an_earlier_releases_exact_resume_had_corrected_the_scale(engine, tmp_path):
    model = Job(3)
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(ballast_run=None)
    fit(engine, model, [lb.ExactResume()], **OPTIONS).save_checkpoint(tmp_path / "2")
    trainer = fit(engine, Job(3), [lb.StepTimer()], ckpt_path=tmp_path / "2", **OPTIONS | {"max_epochs": 4})
    assert_close(full_weights(trainer), by_a_plain_loop(STEPS_OF_THREE))


def test_damaged_notes_are_refused(tmp_path):
    model = Job(3)
    model.on_save_checkpoint = lambda checkpoint: checkpoint["ballast_run"].update(loss_divisor=0)
    fit("single", model, [lb.StepTimer()], **OPTIONS).save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(lb.CheckpointError, match=r"'ballast_run'.*damaged"):
        fit("single", Job(3), [lb.StepTimer()], ckpt_path=tmp_path / "last.ckpt", **OPTIONS)
