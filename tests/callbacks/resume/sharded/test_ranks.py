"""A `ShardedStream` on several ranks."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader
from torchmetrics import SumMetric

import lightning_ballast as lb
from tests.callbacks.resume.reading import Reader, Seen, assert_resumes_exactly, read, resume, saving_after
from tests.callbacks.resume.sharded.shards import (
    READS,
    Stateful,
    loader_of,
    plain,
    promised_steps,
    rows_of,
    steps_of,
    steps_on_all_ranks,
    train,
)
from tests.support.plugin import on_ranks
from tests.support.running import (
    at,
    collectives_so_far,
    from_all_ranks,
    leftovers,
    make_trainer,
    on_engines,
    rank,
)

UNEQUAL = (3, 41, 9, 19)
"""Their sum is even, since Lightning rounds down the mean of the ranks' counts in a logged value."""


class Layered(Reader):
    """Each forward needs all ranks, if the engine shards."""

    def __init__(self, make):
        super().__init__(make)
        del self.weight
        self.layer = torch.nn.Linear(4, 4)

    def loss(self):
        return self.layer(torch.ones(1, 4, device=self.device)).sum()

    def training_step(self, batch, _):
        self.seen.append(Seen(self.current_epoch, batch["row"].tolist(), batch["noise"].tolist()))
        return self.loss()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)


@pytest.mark.every_engine
@on_engines()
def test_unequal_shards_give_the_promised_steps_and_resume(engine, tmp_path):
    shares = 1 if engine in ("single", "tp") else 2
    make = loader_of(UNEQUAL, 12 // shares)
    options = {"kind": Layered, "max_epochs": 1, "accumulate_grad_batches": 2}
    READS.clear()
    whole = train(engine, make, saving_after([6], tmp_path), **options)
    assert set(READS) == set(range(rank() % shares, 4, shares))
    assert rows_of(steps_of(from_all_ranks(whole.seen)[:shares], 2)) == promised_steps(UNEQUAL, 24)
    assert engine != "tp" or from_all_ranks(whole.seen) == [whole.seen] * 2
    assert_resumes_exactly(engine, make, whole, tmp_path, 6, **options)


TWELVE = (30, 28, 30, 7, 30, 31, 30, 30, 29, 30, 30, 30)


def leg(folder, ranks, batch_size, workers, start, end):
    """Some steps with a global batch of 36."""
    accumulation, path = 36 // (ranks * batch_size), folder / f"{start}.ckpt" if start else None
    make = loader_of(TWELVE, batch_size, kind=Stateful, shuffle=10, num_workers=workers)
    saver = at("on_train_end", lambda trainer, _: trainer.save_checkpoint(folder / f"{end}.ckpt"))
    options = {"accumulate_grad_batches": accumulation, "max_steps": end, "ckpt_path": path}
    READS.clear()
    model = train("ddp" if ranks > 1 else "single", make, saver, **options)
    assert set(READS) == set(range(0 if workers else rank(), 0 if workers else 12, ranks))
    return steps_on_all_ranks(model, accumulation)


@pytest.mark.parametrize(
    "legs", [[(2, 3, 1)], pytest.param([(4, 3, 0), (3, 4, 1), (2, 9, 0)], marks=pytest.mark.exhaustive)]
)
def test_an_epoch_goes_on_with_other_ranks(tmp_path, legs):
    steps = leg(tmp_path, 1, 6, 0, 0, 1)
    for number, (ranks, *rest) in enumerate(legs):
        steps += on_ranks(ranks, leg, tmp_path, ranks, *rest, 2 * number + 1, 2 * number + 3)[0]
    steps += leg(tmp_path, 1, 12, 2, len(steps), 13)
    assert steps == leg(tmp_path, 1, 36, 0, 0, 13)


def rest_of_the_epoch(folder):
    model, restarts = resume("ddp", loader_of((6,) * 4, 3), folder, 1, max_epochs=1)
    return rows_of(steps_on_all_ranks(model)), restarts


def test_another_global_batch_loses_no_sample(tmp_path):
    """After 5 samples, one comes again so that two ranks have equal shares."""
    train("single", loader_of((6,) * 4, 5), saving_after([1], tmp_path), max_steps=1)
    rest = [row for (row,) in promised_steps((6,) * 4, 1)[4:]]
    assert on_ranks(2, rest_of_the_epoch, tmp_path)[0] == ([sorted(rest[at : at + 6]) for at in range(0, 20, 6)], [])


@on_engines("ddp")
def test_the_shards_of_a_rank_that_has_not_saved_are_read_forward(engine, tmp_path):
    make = loader_of(UNEQUAL, 8, shuffle=5, kind=Stateful)
    whole = train(engine, make, saving_after([5], tmp_path), max_epochs=1)
    if rank() == 0:
        checkpoint = torch.load(tmp_path / "5.ckpt", weights_only=True)
        del checkpoint["callbacks"]["ballast.ExactResume"]["resume"]["ranks"][1]
        torch.save(checkpoint, tmp_path / "5.ckpt")
    assert_resumes_exactly(engine, make, whole, tmp_path, 5, max_epochs=1)


@on_engines("ddp")
def test_a_step_has_no_collective_for_it(engine):
    counts = {}
    for name, make in (("stream", loader_of((2, 40), 4)), ("list", lambda _: DataLoader([{"row": 0}] * 20))):
        seen = []
        train(
            engine,
            make,
            at("on_train_batch_start", lambda *_, seen=seen: seen.append(collectives_so_far())),
            max_steps=8,
        )
        counts[name] = [later - earlier for earlier, later in pairwise(seen)]
    assert counts["stream"] == counts["list"]


class Scored(Layered):
    def __init__(self, make, lengths=UNEQUAL):
        super().__init__(make)
        self.total, self.lengths = SumMetric(), lengths

    def val_dataloader(self):
        return [loader_of(self.lengths, 4, shuffle=6, num_workers=workers)(self) for workers in (0, 2)]

    def validation_step(self, batch, *_):
        self.loss()
        self.total.update(rows := batch.pop("row").float())
        self.log("mean", rows.mean(), batch_size=len(rows), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("total", self.total)

    def predict_step(self, batch):
        self.loss()
        return batch.pop("row").tolist()


@on_engines("ddp", "fsdp1", "fsdp2", "zero3")
def test_a_validation_counts_each_sample_of_unequal_shards_once(engine):
    rows = [10_000 * shard + row for shard, length in enumerate(UNEQUAL) for row in range(length)]
    trainer = make_trainer(engine, [lb.ExactResume()], num_sanity_val_steps=1)
    trainer.fit(Scored(loader_of((2, 2), 1)))
    for number in (0, 1):
        mean = float(trainer.callback_metrics[f"mean/dataloader_idx_{number}"])
        assert mean == pytest.approx(sum(rows) / len(rows), rel=1e-5), mean
    assert trainer.callback_metrics["total"] == 2 * sum(rows), trainer.callback_metrics
    assert not leftovers(trainer)


@on_engines("ddp", "fsdp1", "fsdp2", "zero3")
def test_each_sample_of_unequal_shards_is_predicted_once(engine):
    rows = [10_000 * shard + row for shard, length in enumerate(UNEQUAL) for row in range(length)]
    written, model = [], Scored(None)
    writer = at("on_predict_batch_end", lambda *_: written.append(1))
    trainer = make_trainer(engine, [lb.ExactResume(), writer])
    batches = trainer.predict(model, loader_of(UNEQUAL, 4)(model))
    by_rank = from_all_ranks(batches)
    assert len(by_rank[0]) != len(by_rank[1])
    assert sorted(row for own in by_rank for batch in own for row in batch) == rows
    assert len(written) == len(batches)
    assert not leftovers(trainer)


@on_engines("ddp")
def test_what_could_hang_is_refused_on_all_ranks(engine):
    stream = lb.ShardedStream(partial(plain, (4, 4)), 2)
    for make, message in (
        (loader_of((4, 4, 4), 2), r"3 shards cannot be shared out among 2 .*\(1, 3\).*`shards=6`"),
        (loader_of((4, 0), 2), r"`make\(1, 2\)` gives no sample"),
        (lambda _: DataLoader(ChainDataset([stream])), "must itself be the dataset"),
        (lambda _: DataLoader(lb.ShardedStream(range, 2, share=(0, 1))), "Leave `share` out"),
    ):
        with pytest.raises(lb.ConfigurationError, match=message):
            train(engine, make)
    with pytest.raises(lb.ConfigurationError, match=r"on 2 ranks needs `lb\.ExactResume"):
        read(engine, lambda _: DataLoader(stream))
    with pytest.raises(lb.ConfigurationError, match="gives some ranks no batch"):
        make_trainer(engine, [lb.ExactResume()]).validate(Scored(None, (4, 0)))
