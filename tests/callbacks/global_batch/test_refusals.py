"""What `GlobalBatch` cannot do, and the counts that it takes."""

import math
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler
from lightning.pytorch.tuner import Tuner
from torch.optim import LBFGS
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.callbacks.global_batch.language import SIZE, Language, Plain, texts, train
from tests.support.running import at, make_trainer, on_engines, rank


@on_engines("ddp")
def test_numbers_that_do_not_divide_are_refused_with_those_that_would(engine):
    ways = "a global batch of 8 or 16, or a loader's batch size of 1, 2, 3 or 6, or 1 or 3 data-parallel ranks"
    with pytest.raises(lb.ConfigurationError, match=f"12 cannot be made of batches of 4 on 2 .* ranks. Use {ways}"):
        train(engine, Language(texts(24), 4), [lb.GlobalBatch(12)])


@on_engines("ddp")
def test_ranks_with_other_batch_sizes_are_refused_and_do_not_hang(engine):
    with pytest.raises(lb.ConfigurationError, match=r"the batch sizes \[2, 3\]"):
        train(engine, Language(texts(24), 2 + rank()), [lb.GlobalBatch(12)])


@on_engines("ddp")
def test_a_negative_count_on_one_rank_is_refused_on_all(engine):
    with pytest.raises(lb.ConfigurationError, match="step 0, `weight` has given a count that is negative"):
        train(engine, Language(texts(24)), [lb.GlobalBatch(12, weight=lambda _: 5 - 6 * rank())])


def test_the_guard_skips_a_count_that_is_nan():
    weight = lb.GlobalBatch(
        SIZE, weight=lambda batch: math.nan if 3 in batch["id"] else (batch["labels"] >= 0).sum() - 2
    )
    trainer = train("single", Language(rows := texts(24)), [weight, guard := lb.NonFiniteGuard()])
    Plain(rows, [range(12, 24)]).check(trainer)
    assert guard.num_skipped == 1


def changed(**attributes):
    model = Language(texts(24))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


class Fetching(Language):
    def training_step(self, dataloader_iter):
        raise AssertionError


@pytest.mark.parametrize(
    ("model", "others", "options", "words"),
    [
        (changed, [], {"accumulate_grad_batches": 4}, "`accumulate_grad_batches=4`, but GlobalBatch needs 6"),
        (changed, [GradientAccumulationScheduler({0: 2})], {}, "would both set the accumulation"),
        (
            changed,
            [at("on_train_epoch_start", lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 2))],
            {},
            "has changed `trainer.accumulate_grad_batches` to 2",
        ),
        (lambda: changed(automatic_optimization=False), [], {}, "does not support manual optimization"),
        (lambda: changed(configure_optimizers=lambda: LBFGS([torch.zeros(1, requires_grad=True)])), [], {}, "L-BFGS"),
        (lambda: Fetching(texts(24)), [], {}, "fetches its own batches"),
        (lambda: changed(batch_size=None), [], {}, "a DataLoader, has no batch size.*`micro_batch_size`"),
        (lambda: changed(train_dataloader=lambda: [DataLoader(texts(4), 2)] * 2), [], {}, "several training loaders"),
        (lambda: Language(texts(11), drop_last=True), [], {}, "fewer samples than a global batch of 12"),
    ],
)
def test_a_job_that_cannot_be_served_is_refused(model, others, options, words):
    trainer = make_trainer("single", [lb.GlobalBatch(SIZE), *others], limit_val_batches=0, **options)
    with pytest.raises(lb.BallastError, match=words):
        trainer.fit(model())
    assert (trainer.global_step, trainer.accumulate_grad_batches) == (0, options.get("accumulate_grad_batches", 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight": "tokens"}, "one of 'labels', 'causal_labels'"),
        ({"weight": lb.rules.LabelCount}, "or a function of the batch"),
        ({"weight": lambda batch: batch["labels"] >= 0}, r"one number.*a tensor of the shape \(2, 7\)"),
        ({"weight": lambda _: None}, "one number.*a NoneType"),
        ({"weight": lb.rules.LabelCount("targets")}, "no labels at 'targets': it is a dict with 'id', 'tokens'"),
        ({"micro_batch_size": 3}, "is 3, but the training loader has a batch size of 2"),
    ],
)
def test_a_wrong_argument_is_named(options, words):
    with pytest.raises(lb.ConfigurationError, match=words):
        train("single", Language(texts(24)), [lb.GlobalBatch(SIZE, **options)])


def test_the_tuner_may_try_any_batch_size_and_its_result_is_checked(tmp_path):
    options = {"limit_val_batches": 0, "default_root_dir": tmp_path}
    trainer, model = make_trainer("single", [lb.GlobalBatch(SIZE)], **options), Language(texts(24), 5)
    model.val_dataloader = lambda: []  # The tuner of Lightning 2.4 would validate, whatever the limit.
    Tuner(trainer).scale_batch_size(model, steps_per_trial=1, init_val=5, max_trials=1)
    assert model.batch_size in (5, 10)
    with pytest.raises(lb.ConfigurationError, match="12 cannot be made of batches of"):
        train("single", model, [lb.GlobalBatch(SIZE), BatchSizeFinder("power", 1, 5, 1)], **options)


def test_labels_are_found_in_any_kind_of_batch():
    labels = torch.tensor([[0, 1, 2], [3, 0, 0]])
    for field, batch in ((1, (None, labels)), ("0.y", [{"y": labels}]), ("y", SimpleNamespace(y=labels))):
        assert lb.rules.LabelCount(field, ignore_index=0)(batch) == 3
        assert lb.rules.LabelCount(field, ignore_index=0, shift=1)(batch) == 2
