"""Each step equals that of a plain loop on the whole global batch."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import lightning_ballast as lb
from tests.callbacks.global_batch import language
from tests.callbacks.global_batch.language import SIZE, Language, Plain, steps_of, texts, train
from tests.jobs.test_cost import Reads
from tests.support import standin
from tests.support.devices import on_devices
from tests.support.running import (
    Metrics,
    assert_close,
    at,
    collectives_so_far,
    from_all_ranks,
    full_weights,
    incidents,
    leftovers,
    on_engines,
    rank,
)
from tests.support.small import saving_every

HALF = range(0, 99, 2)
"""With so many samples empty, some micro-batches are."""


def by_tokens(size=SIZE, **options):
    return lb.GlobalBatch(size, weight="causal_labels", **options)


@pytest.mark.every_engine
@on_engines()
def test_the_step_is_that_of_the_whole_global_batch(engine):
    """On two ranks, 29 samples leave one of them a batch of nothing but a filler."""
    model, metrics = Language(rows := texts(29, HALF)), Metrics()
    callbacks = [by_tokens(), lb.GradientClip(0.7), lb.NonFiniteGuard()]
    trainer = train(engine, model, callbacks, max_epochs=2, logger=metrics)
    steps = steps_of(model)
    plain = Plain(rows, steps, max_norm=0.7)
    assert list(map(len, steps)) == [12, 12, 5] * 2
    assert min(plain.norms) < 0.7 < max(plain.norms)
    plain.check(trainer)
    assert metrics["grad_norm"] == pytest.approx(plain.norms, abs=1e-5)
    assert metrics["global_batch/loss"] == pytest.approx(plain.losses, abs=1e-5)
    assert metrics["global_batch/items"] == [
        sum((rows[id_]["labels"][1:] >= 0).sum().item() for id_ in ids) for ids in steps
    ]
    assert model.accumulation_at_first == (6 if engine in ("single", "tp") else 3)
    assert (callbacks[-1].num_skipped, trainer.accumulate_grad_batches, leftovers(trainer)) == (0, 1, [])


@on_engines("ddp", ranks=3)
@pytest.mark.parametrize("resumable", [False, True])
def test_a_filler_counts_for_nothing_wherever_it_lies(engine, resumable):
    for count, batch_size in ((13, 2), (16, 2), (17, 4), (19, 2), (14, 1)):
        model = Language(rows := texts(count), batch_size, language.mean_of_samples)
        trainer = train(engine, model, [lb.GlobalBatch(SIZE), *[lb.ExactResume(0)] * resumable], max_epochs=2)
        steps = steps_of(model)
        assert list(map(len, steps)) == [12, count - 12] * 2
        Plain(rows, steps, language.mean_of_samples).check(trainer)


@on_engines("ddp")
def test_the_users_own_sampler_is_left_as_it_was(engine):
    sampler = DistributedSampler(rows := texts(15), 2, rank(), shuffle=False)
    trainer = train(engine, Language(rows, sampler=sampler), [by_tokens()], use_distributed_sampler=False)
    Plain(rows, [range(12), range(12, 15)]).check(trainer)
    assert len(list(sampler)) == len(sampler) == 8


@on_engines("single", "ddp")
@pytest.mark.parametrize("resumable", [False, True])
def test_drop_last_drops_the_short_global_batch(engine, resumable):
    """Filled up for two ranks, 35 samples would make three steps."""
    model = Language(rows := texts(35), drop_last=True)
    trainer = train(engine, model, [by_tokens(), *[lb.ExactResume(0)] * resumable], max_epochs=2)
    steps = steps_of(model)
    assert list(map(len, steps)) == [12] * 4
    Plain(rows, steps).check(trainer)
    assert trainer.limit_train_batches == 1.0


@on_engines("ddp", "zero0", "zero2", "zero2-offload", "zero3-offload")
def test_the_trainers_and_deepspeeds_clipping_see_the_true_gradient(engine):
    model = Language(rows := texts(27))
    trainer = train(engine, model, [by_tokens()], gradient_clip_val=0.3)
    plain = Plain(rows, steps_of(model), max_norm=0.3)
    assert min(plain.norms) > 0.3
    plain.check(trainer)


class Looking(lb.StepCallback):
    def __init__(self):
        self.norms = []

    def measure(self, step):
        gradients = step.gradients
        shares = (each.square().sum() / n for each, n in zip(gradients.tensors, gradients.replicas, strict=True))
        return {"mine": sum(shares)}

    def after_update(self, step):
        self.norms.append(math.sqrt(step.numbers["mine"]))


@on_engines("ddp", "fsdp2", "zero1")
def test_all_that_measures_the_gradient_sees_the_true_one(engine):
    def run(*callbacks, **clipping):
        model, metrics = Language(rows := texts(27)), Metrics()
        trainer = train(engine, model, [by_tokens(), *callbacks], logger=metrics)
        (plain := Plain(rows, steps_of(model), **clipping)).check(trainer)
        return metrics, plain.norms

    metrics, norms = run(lb.GradientClip(lb.rules.ByValue(0.05)), lb.LayerStats(1, depth=1), max_value=0.05)
    assert metrics["layer_grad_norm/net"] == pytest.approx(norms, abs=1e-5)
    assert metrics["grad_clip_fraction"] == [1, 1, 1]
    metrics, norms = run(lb.GradientClip(lb.rules.PerTensorNorm(max_norm=0.3)), max_norm=0.3)
    assert metrics["grad_norm"] == pytest.approx(norms, abs=1e-5)
    _, norms = run(own := Looking())
    assert own.norms == pytest.approx(norms, abs=1e-5)


@on_engines("single", "fsdp1", "tp", "zero3")
def test_a_step_with_no_items_is_skipped_and_is_no_fault(engine, tmp_path):
    rows, guard, average = texts(36, empty=range(12, 24)), lb.NonFiniteGuard("raise"), lb.EMA(0.5, after_fit="live")
    shares = 1 if engine in ("single", "tp") else 2
    for others in ([], [guard, lb.SpikeRollback(), average]):
        model = Language(rows, sampler=DistributedSampler(rows, shares, rank() % shares, shuffle=False))
        trainer = train(engine, model, [by_tokens(), *others], default_root_dir=tmp_path)
        Plain(rows, [range(12), range(24, 36)]).check(trainer)
    assert average.num_updates == 2
    assert [(each["kind"], each["step"]) for each in incidents(tmp_path)] == [("empty_step", 1)] * 2


@on_engines("ddp", "zero2")
def test_the_guard_blames_the_bad_batch_and_not_an_empty_one(engine, tmp_path):
    rows = texts(24, empty=(12, 14))
    model = Language(rows, faults={21: math.nan}, sampler=DistributedSampler(rows, 2, rank(), shuffle=False))
    trainer = train(engine, model, [by_tokens(), lb.NonFiniteGuard(), lb.BlackBox()], default_root_dir=tmp_path)
    Plain(rows, [range(12)]).check(trainer)
    (skip,) = incidents(tmp_path)
    assert (skip["ranks"], skip["batch"], skip["reproducible"]) == ([1], 5, True)


@on_engines("single", "ddp")
def test_the_rollbacks_experiments_see_the_true_loss(engine, tmp_path):
    def spoil(trainer, module):
        if trainer.global_step == 30 and not spoiled:
            spoiled.append(module.net[-1].weight.data.mul_(-30))

    spoiled, model, metrics = [], Language(texts(SIZE, HALF), 3), Metrics()
    rollback = lb.SpikeRollback(snapshot_every=5, confirm_steps=2, outliers=lb.rules.Outliers(warmup_steps=10))
    callbacks = [by_tokens(), rollback, at("on_train_batch_start", spoil)]
    train(engine, model, callbacks, max_epochs=45, logger=metrics, default_root_dir=tmp_path)
    (figures,) = (each["experiment"] for each in incidents(tmp_path) if each["kind"] == "rollback")
    assert figures["known_before"] in [pytest.approx(loss, abs=1e-5) for loss in metrics["global_batch/loss"]]
    # Each step has all the samples, so a mean over all items is the same however they fall into batches.
    assert figures["known_restored"] == pytest.approx(figures["suspect_restored"], abs=1e-5)


@on_engines("single", "ddp", "zero2")
def test_large_counts_do_not_overflow_float16(engine):
    model = Language(rows := texts(29, HALF))
    weight = lb.GlobalBatch(SIZE, weight=lambda batch: 1e5 * lb.rules.LabelCount(shift=1)(batch))
    trainer = train(engine, model, [weight], loss_scale=1024)
    Plain(rows, steps_of(model)).check(trainer, 3e-3)


@on_devices("cpu", "cuda")
def test_an_empty_batch_does_not_spoil_the_epochs_logged_mean():
    class Logging(Language):
        def training_step(self, batch, index):
            self.log("loss", loss := super().training_step(batch, index), on_epoch=True, batch_size=2)
            losses.append(loss.item())
            return loss

    losses = []
    trainer = train("single", Logging(texts(12, empty=(0, 1, 6, 7))), [by_tokens()], max_epochs=2)
    assert torch.tensor(losses[6:]).isnan().sum() == 2
    assert_close(trainer.callback_metrics["loss_epoch"], torch.tensor(losses[6:]).nanmean())


@on_engines("ddp", "fsdp2", "zero2")
def test_it_adds_no_collective_and_reads_only_each_batchs_count(engine):
    def count(*callbacks):
        reads, collectives = Reads(), []

        def switch(trainer, _):
            if trainer.fit_loop.epoch_loop.batch_idx in (6, 9):
                collectives.append(collectives_so_far())
                reads.__enter__() if len(collectives) == 1 else reads.__exit__(None, None, None)

        look = at("on_train_batch_start", switch)
        train(engine, Language(texts(48)), [look, *callbacks], accumulate_grad_batches=3)
        return collectives[1] - collectives[0], sum(reads.seen[name] for name in ("tolist", "item", "__float__", "cpu"))

    collectives, reads = count(lb.GradientClip(1), lb.NonFiniteGuard())
    assert count(lb.GlobalBatch(SIZE)) == (collectives, reads)
    assert count(by_tokens()) == (collectives, reads + 3)
    assert count(by_tokens(), lb.GradientClip(1), lb.NonFiniteGuard()) == (collectives, reads + 3)


def test_full_batches_of_samples_change_no_bit():
    stock = train("single", Language(rows := texts(18), 3), [], accumulate_grad_batches=3)
    assert_close(full_weights(train("single", Language(rows, 3), [lb.GlobalBatch(9)])), full_weights(stock), 0)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_streams_and_loaders_with_no_batch_size():
    rows, uneven = texts(17), [[0], [1, 2, 3, 4], [5, 6], [7, 8, 9], [10]]
    for loader, options, steps in (
        (DataLoader(Rows(rows), 4), {}, [range(12), range(12, 17)]),
        (DataLoader(rows, batch_sampler=uneven), {"micro_batch_size": 4}, [range(7), range(7, 11)]),
    ):
        model = Language(rows, mean=language.mean_of_samples)
        model.train_dataloader = lambda loader=loader: loader
        trainer = train("single", model, [lb.GlobalBatch(SIZE, **options)])
        Plain(rows, steps, language.mean_of_samples).check(trainer)


def test_several_loaders_of_which_the_first_is_short():
    class Both(Language):
        def train_dataloader(self):
            return [DataLoader(self.rows[:2], 1, drop_last=True), DataLoader(self.rows[2:], 5)]

        def on_before_batch_transfer(self, batch, _):
            return {key: torch.cat([part[key] for part in batch]) for key in batch[0]}

    trainer = train("single", Both(rows := texts(22)), [by_tokens(micro_batch_size=6)])
    Plain(rows, [range(12), [0, 1, *range(12, 22)]]).check(trainer)


def test_the_accumulation_follows_a_reloaded_loader():
    model = Language(rows := texts(27))
    grow = at("on_train_epoch_end", lambda _, module: setattr(module, "batch_size", 6))
    callbacks = [by_tokens(), lb.ExactResume(0), grow]
    trainer = train("single", model, callbacks, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    steps = steps_of(model)
    assert list(map(len, steps)) == [12, 12, 3] * 2
    Plain(rows, steps).check(trainer)


def test_an_epoch_that_ends_inside_a_step_leaves_no_count_behind():
    model = Language(rows := texts(24))
    model.on_train_batch_start = lambda _, index: -1 if (model.current_epoch, index) == (0, 8) else None
    trainer = train("single", model, [by_tokens()], max_epochs=2)
    Plain(rows, [range(12), range(12), range(12, 24)]).check(trainer)


@on_engines("fsdp2", "zero3", ranks=3)
def test_a_resume_on_another_number_of_ranks(engine, tmp_path):
    """Under tensor parallelism, the three ranks are one data-parallel rank."""
    rows, saver = texts(29, HALF), saving_every(1, tmp_path)
    first, second = Language(rows, 3, shuffle=True), Language(rows, 2, shuffle=True)
    train("tp", first, [by_tokens(), lb.ExactResume(0), saver], max_steps=1, enable_checkpointing=True)
    trainer = train(engine, second, [by_tokens(), lb.ExactResume(0)], max_epochs=2, ckpt_path=tmp_path / "1.ckpt")
    steps = steps_of(first, second)
    assert list(map(len, steps)) == [12, 12, 5] * 2
    Plain(rows, steps).check(trainer)


@pytest.mark.parametrize("step", [1, 3])
def test_lightnings_own_resume_goes_on_with_whole_steps(step, tmp_path):
    """It reads the epoch's data from the start, but only for the steps that are left."""
    rows = texts(36)
    train("single", Language(rows, 6), [by_tokens(), saving_every(1, tmp_path)], enable_checkpointing=True)
    trainer = train("single", Language(rows, 2), [by_tokens()], max_epochs=2, ckpt_path=tmp_path / f"{step}.ckpt")
    epoch = [range(start, start + 12) for start in (0, 12, 24)]
    Plain(rows, epoch[:step] + epoch[: 3 - step] + epoch).check(trainer)


class Fused(torch.autograd.Function):
    """Takes the mean inside one node, as compiled code and fused kernels do."""

    @staticmethod
    def forward(context, logits, labels):
        with torch.enable_grad():
            loss = language.masked_mean(leaf := logits.detach().requires_grad_(), labels)
            (context.gradient,) = torch.autograd.grad(loss, leaf)
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.gradient, None


class Passing(torch.autograd.Function):
    """ZeRO-3 puts such a node behind the loss."""

    @staticmethod
    def forward(_, loss):
        return loss.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient


def wrapped_mean(logits, labels):
    return Passing.apply(language.masked_mean(logits, labels))


def early_mean(logits, labels):
    """The division lies far from the loss."""
    mask = labels != language.IGNORED
    terms = -logits.log_softmax(1) * (mask / mask.sum())[:, None]
    return (terms * F.one_hot(labels.clamp(min=0), logits.size(1))).sum(1).flip(0).sum()


@on_devices("cuda")
def test_a_count_on_the_device_is_exact_for_any_loss_and_is_awaited_once():
    def run(mean, *callbacks):
        model, counts = Language(texts(36, empty=(0, 1, 26, 27)), mean=mean), []
        note = at("on_train_batch_start", lambda *_: counts.append(waits.total()))
        with standin.host_waits() as waits:
            trainer = train("single", model, [note, *callbacks], **{"accumulate_grad_batches": 6})
        return trainer, counts[12] - counts[6]

    _, guarded = run(language.cross_entropy, lb.NonFiniteGuard())
    plain = Plain(texts(36, empty=(0, 1, 26, 27)), [range(start, start + 12) for start in (0, 12, 24)], max_norm=0.7)
    means = (language.cross_entropy, language.masked_mean, language.normalized_mask, early_mean)
    for mean in (*means, Fused.apply, wrapped_mean):
        trainer, weighted = run(mean, by_tokens(), lb.NonFiniteGuard("raise"), lb.GradientClip(0.7))
        plain.check(trainer)
        assert weighted == guarded + 6
    assert run(language.mean_of_samples, lb.GlobalBatch(SIZE))[1] == run(language.mean_of_samples)[1]


@on_devices("cuda")
@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
def test_on_a_card_for_each_rank(engine):
    """Only the device knows which batches are empty, and each engine puts other nodes around the loss."""
    model = Language(rows := texts(29, HALF))
    trainer = train(engine, model, [by_tokens(), lb.ExactResume(0), lb.GradientClip(0.7)])
    assert from_all_ranks(trainer.strategy.root_device.type) == ["cuda"] * 2
    Plain(rows, steps_of(model), max_norm=0.7).check(trainer)
