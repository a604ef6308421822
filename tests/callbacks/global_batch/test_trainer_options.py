"""The Trainer's other options and callbacks act as they would on a loader of whole global batches."""

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, Sampler

import lightning_ballast as lb
from tests.callbacks.global_batch.language import SIZE, Language, Plain, steps_of, texts, train
from tests.support.running import assert_close, full_weights, on_engines, rank
from tests.support.small import saving_every


class Validating(Language):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.validated_at = []

    def val_dataloader(self):
        return DataLoader(self.rows[:2], 2)

    def on_before_batch_transfer(self, batch, index):
        return super().on_before_batch_transfer(batch, index) if self.trainer.training else batch

    def validation_step(self, *_):
        self.validated_at.append(self.global_step)


def by_tokens():
    return lb.GlobalBatch(SIZE, weight="causal_labels")


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2},
        {"val_check_interval": 0.5},
        {"val_check_interval": 5, "check_val_every_n_epoch": None},
        {"limit_train_batches": 2},
        {"limit_train_batches": 9},
        {"limit_train_batches": 0.9, "val_check_interval": 0.7},
    ],
    ids=str,
)
def test_the_trainer_counts_whole_global_batches(options, drop_last):
    def run(batch_size, *callbacks):
        model = Validating(texts(63), batch_size, drop_last=drop_last)
        return full_weights(train("single", model, callbacks, max_epochs=2, limit_val_batches=1, **options)), model

    weights, whole = run(SIZE)
    for split_weights, split in (run(2, by_tokens()), run(6, by_tokens(), lb.ExactResume(0))):
        assert split.validated_at == whole.validated_at != []
        assert_close(split_weights, weights)


@on_engines("single", "ddp", "zero2")
@pytest.mark.parametrize(("every_n_epoch", "expected"), [(1, [3, 7]), (None, [3, 6])])
def test_a_resume_with_another_split_validates_at_the_same_steps(engine, every_n_epoch, expected, tmp_path):
    options = {"limit_val_batches": 1, "val_check_interval": 3, "check_val_every_n_epoch": every_n_epoch}
    options |= {"limit_train_batches": 4, "max_epochs": 2}
    rows = texts(63)
    first, second = Validating(rows, 3, shuffle=True), Validating(rows, 1, shuffle=True)
    callbacks = [by_tokens(), lb.ExactResume(0), saving_every(2, tmp_path)]
    train(engine, first, callbacks, max_steps=2, enable_checkpointing=True, **options)
    trainer = train(engine, second, [by_tokens(), lb.ExactResume(0)], ckpt_path=tmp_path / "2.ckpt", **options)
    assert first.validated_at + second.validated_at == expected
    steps = steps_of(first, second)
    assert list(map(len, steps)) == [SIZE] * 8
    Plain(rows, steps).check(trainer)


def test_an_accumulation_of_the_users_keeps_the_options_in_micro_batches():
    options = {"accumulate_grad_batches": 3, "limit_train_batches": 12, "val_check_interval": 6}
    train("single", model := Validating(texts(63), 4), [by_tokens()], limit_val_batches=1, **options)
    assert model.validated_at == [2, 4]


def test_an_interval_that_no_epoch_reaches_is_refused():
    train("single", model := Validating(texts(26)), [by_tokens()], limit_val_batches=1, val_check_interval=3)
    assert model.validated_at == [3]
    with pytest.raises(lb.ConfigurationError, match=r"`val_check_interval=4` counts steps, and an epoch has only 3\."):
        train("single", Validating(texts(26)), [by_tokens()], limit_val_batches=1, val_check_interval=4)


def test_an_estimate_from_before_the_accumulation_was_known_is_refused():
    class Early(Callback):
        def setup(self, trainer, *_, **__):
            self.steps = trainer.estimated_stepping_batches

    train("single", Language(texts(24)), [by_tokens(), late := Early()])
    assert late.steps == 2
    with pytest.raises(lb.ConfigurationError, match="estimated_stepping_batches` was read before"):
        train("single", Language(texts(24)), [Early(), by_tokens()])


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from range(63)


@on_engines("ddp")
def test_a_loader_that_only_exact_resume_can_share_out_is_checked_and_limited(engine):
    def run(batch_size):
        model = Language(texts(63), batch_size, sampler=Endless())
        return train(engine, model, [by_tokens(), lb.ExactResume(0)], limit_train_batches=2)

    Plain(texts(63), [range(12), range(12, 24)]).check(run(2))
    with pytest.raises(lb.ConfigurationError, match="12 cannot be made of batches of 4"):
        run(4)


class Clipping(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), 0.7)


@on_engines("single", "ddp")
def test_a_callback_that_is_listed_earlier_sees_the_true_gradient(engine):
    trainer = train(engine, model := Language(rows := texts(29)), [Clipping(), by_tokens(), lb.NonFiniteGuard()])
    plain = Plain(rows, steps_of(model), max_norm=0.7)
    assert min(plain.norms) < 0.7 < max(plain.norms)
    plain.check(trainer)


@on_engines("ddp", "fsdp1", "tp", "zero2", "zero3-offload")
def test_such_a_callback_on_one_rank_alone_changes_nothing(engine):
    class Looking(Callback):
        def on_before_optimizer_step(self, *_):
            pass

    callbacks = [Looking() if rank() == 0 else Callback(), by_tokens(), lb.GradientClip(0.7)]
    trainer = train(engine, model := Language(rows := texts(29, range(0, 29, 2))), callbacks)
    Plain(rows, steps_of(model), max_norm=0.7).check(trainer)


def test_lightnings_weight_averaging_may_renew_the_batch_norms():
    def run(batch_size, *callbacks):
        model = Language(texts(24), batch_size)
        model.unused = nn.BatchNorm1d(3)
        return train("single", model, [*callbacks, StochasticWeightAveraging(0.05, 2, 1, device=None)], max_epochs=3)

    assert_close(full_weights(run(4, by_tokens())), full_weights(run(SIZE)))


@pytest.mark.parametrize(
    ("text", "weight"),
    [
        ("causal_labels", lb.rules.LabelCount(shift=1)),
        ("{field: 1}", lb.rules.LabelCount(1)),
        ("torch.numel", torch.numel),
    ],
)
def test_each_kind_of_weight_can_be_named_in_yaml(text, weight):
    (parser := ArgumentParser(exit_on_error=False)).add_class_arguments(lb.GlobalBatch, "batch")
    config = parser.parse_string(f"batch: {{size: 12, weight: {text}}}")
    assert parser.instantiate_classes(config).batch.weight == weight
