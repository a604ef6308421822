"""Both rules, on data that hooks resize, that refers to the model, or whose samples hold more than their content."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    default_collate,
    get_worker_info,
)

import lightning_ballast as lb
from tests.callbacks.resume import sources
from tests.callbacks.resume.reading import (
    Reader,
    assert_like_stock,
    assert_resumes_exactly,
    assert_starts_again,
    read,
    saving_after,
)
from tests.callbacks.resume.sources import Table, forked
from tests.support import standin
from tests.support.devices import on_devices
from tests.support.running import at, on_engines

SECONDS = itertools.count(1_900_000_000)


def assert_both_rules(make, folder, stops, **options):
    """It returns the warnings of the resumed runs."""
    whole = read("single", make, lb.ExactResume(), saving_after(stops, folder), **options)
    assert_like_stock(whole, read("single", make, **options))
    resumed = [assert_resumes_exactly("single", make, whole, folder, stop, **options) for stop in stops]
    return [message for model in resumed for message in model.messages]


RESIZINGS = {
    "shrinking": lambda loader, epoch: setattr(loader.dataset, "rows", range(16 - 4 * epoch)),
    "growing": lambda loader, epoch: setattr(loader.dataset, "rows", [*range(100, 100 + 4 * epoch), *range(16)]),
    "pruned": lambda loader, epoch: setattr(loader.sampler, "indices", range(16 - 4 * epoch)),
    "larger batches": lambda loader, epoch: setattr(loader.batch_sampler, "batch_size", 2 + 2 * epoch),
}


@pytest.mark.parametrize("name", RESIZINGS)
def test_data_that_a_hook_resizes(name, tmp_path):
    class Resizing(Reader):
        def on_train_epoch_start(self):
            RESIZINGS[name](self.trainer.train_dataloader, self.current_epoch)

    def make(_):
        sampler = SubsetRandomSampler(range(16)) if name == "pruned" else None
        return DataLoader(Table(range(16)), 2, shuffle=name == "shrinking", sampler=sampler)

    messages = assert_both_rules(make, tmp_path, (8, 10), kind=Resizing)
    assert all("but Lightning expects 8" in message for message in messages)


def test_a_batch_sampler_that_gives_tensors_for_a_dataset_to_index_with(tmp_path):
    class Indexing(Table):
        def __getitems__(self, indices):
            return {"row": torch.arange(8)[indices]}

    def make(_):
        return DataLoader(Indexing(range(8)), batch_sampler=torch.arange(8).split(4), collate_fn=dict)

    assert_both_rules(make, tmp_path, [1])


def test_a_batch_sampler_that_gives_generators(tmp_path):
    class Pairs:
        def __iter__(self):
            return ((first + step for step in range(2)) for first in range(0, 8, 2))

    assert_both_rules(lambda _: DataLoader(Table(range(8)), batch_sampler=Pairs()), tmp_path, [1])


class Split(Table):
    def __init__(self, seed=0):
        super().__init__(range(8))
        self.generator, self.split = np.random.default_rng(seed), None

    def __getitem__(self, index):
        if self.split is None:
            self.split = self.generator.permutation(100)
        return {"row": self.split[index], "noise": self.generator.random()}


class SplitInADict(Table):
    def __init__(self):
        super().__init__(range(8))
        self.generator, self.kept = np.random.default_rng(0), {}

    def split(self):
        if not self.kept:
            self.kept["split"] = self.generator.permutation(100)
        return self.kept["split"]

    def __getitem__(self, index):
        return {"row": self.split()[index], "noise": self.generator.random()}


class CachedSplit(SplitInADict):
    @cached_property
    def drawn(self):
        return self.generator.permutation(100)

    def __getitem__(self, index):
        return {"row": self.drawn[index], "noise": self.generator.random()}


class Splitter:
    def __init__(self, generator):
        self.generator, self.drawn = generator, None

    def split(self):
        return draw_once(self)


def draw_once(splitter):
    if splitter.drawn is None:
        splitter.drawn = splitter.generator.permutation(100)
    return splitter.drawn


def in_a_closure(generator):
    drawn = None

    def split():
        nonlocal drawn
        drawn = generator.permutation(100) if drawn is None else drawn
        return drawn

    return split


def in_a_slot(generator):
    kept = {"split": None}

    def split():
        kept["split"] = generator.permutation(100) if kept["split"] is None else kept["split"]
        return kept["split"]

    return split


class SplitElsewhere(Table):
    def __init__(self, make):
        super().__init__(range(8))
        self.generator = np.random.default_rng(0)
        self.split = make(self.generator)

    def __getitem__(self, index):
        return {"row": self.split()[index], "noise": self.generator.random()}


SPLITS = {
    "helper": (partial(SplitElsewhere, lambda generator: Splitter(generator).split), {}, [6]),
    "closure": (partial(SplitElsewhere, in_a_closure), {}, [6]),
    "slot": (partial(SplitElsewhere, in_a_slot), {}, [6]),
    "cache": (partial(SplitElsewhere, lambda generator: cache(partial(generator.permutation, 100))), {}, [6]),
    "attribute": (Split, {}, (1, 4, 6)),
    "dict": (SplitInADict, {}, [6]),
    "cached": (CachedSplit, {}, [6]),
    "workers": (Split, forked(2), (1, 7)),
    "persistent parts": (
        lambda: ConcatDataset(map(Split, range(3))),
        forked(2) | {"persistent_workers": True},
        (3, 13),
    ),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_that_the_first_sample_draws_is_the_same_in_each_worker_and_resume(name, tmp_path):
    dataset, options, stops = SPLITS[name]
    assert not assert_both_rules(lambda _: DataLoader(dataset(), 2, shuffle=True, **options), tmp_path, stops)


@pytest.mark.parametrize("is_kept", [True, False])
def test_so_it_is_if_the_loader_is_made_for_each_epoch(is_kept, tmp_path):
    def make(module):
        return DataLoader(vars(module).setdefault("split", Split()) if is_kept else Split(), 2, shuffle=True)

    assert not assert_both_rules(make, tmp_path, (4, 5), reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("workers", [0, 3])
def test_other_workers_go_on_with_that_split(workers, tmp_path):
    def make(_, workers=2):
        return DataLoader(Split(), 2, shuffle=True, **forked(workers))

    whole = read("single", make, lb.ExactResume(), saving_after([2], tmp_path), max_epochs=1)
    assert_resumes_exactly("single", partial(make, workers=workers), whole, tmp_path, 2, max_epochs=1)


def stamping(kind):
    """A `collate_fn` that adds to each sample what no other run would add."""
    second = next(SECONDS)
    stamp = {
        "seconds": lambda: second,
        "text": lambda: f"2031-05-04 12:00:{second % 60:02}",
        "nanoseconds": lambda: next(SECONDS) * 10**9,
        "noise": random.SystemRandom().random,
        "worker": lambda: get_worker_info().id,
    }[kind]
    # The rows may merely count up, so a label shows which samples they are.
    return lambda samples: default_collate([each | {"stamp": stamp(), "label": each["row"] % 3} for each in samples])


@pytest.mark.parametrize(("kind", "workers"), [("seconds", 0), ("text", 0), ("worker", 2)])
def test_a_stamp_does_not_move_a_map_style_position(kind, workers, tmp_path):
    def make(_):
        return DataLoader(Table(range(8)), 2, shuffle=True, collate_fn=stamping(kind), **forked(workers))

    assert not assert_both_rules(make, tmp_path, [2], max_epochs=1)


@pytest.mark.parametrize("kind", ["seconds", "text", "nanoseconds", "noise"])
@pytest.mark.parametrize("stream", [sources.Stream, sources.Continuing])
def test_nor_does_it_move_that_of_a_stream(stream, kind, tmp_path):
    def make(_):
        return DataLoader(stream(20, 0, 1), collate_fn=stamping(kind))

    assert ["with the same samples" in each for each in assert_both_rules(make, tmp_path, [18], max_epochs=1)] == [True]


def test_the_same_labels_on_other_samples_are_no_proof(tmp_path):
    """Files that are sorted by their class have those labels in any order within it."""

    class Files(sources.Stream):
        def __iter__(self):
            return ({"row": float(row), "label": row % 3} for row in self.rows)

    def make(_, first=0):
        files = Files(0, 0, 1)
        files.rows = [(first + row) % 24 for row in range(24)]
        return DataLoader(files, 2)

    whole = read("single", make, lb.ExactResume(), saving_after([6], tmp_path), max_epochs=1)
    assert_starts_again("single", partial(make, first=6), whole, tmp_path, 6, max_epochs=1)


def test_nor_does_it_send_a_stream_back_to_its_first_epoch(tmp_path):
    def make(_):
        return DataLoader(sources.CountingStream(8, 0, 1), 2, collate_fn=stamping("seconds"))

    assert_both_rules(make, tmp_path, (4, 8), max_epochs=3)


@pytest.mark.parametrize("make_id", [lambda _: 1, int, "sample {}".format], ids=["constant", "counter", "numbered"])
def test_ids_that_any_order_would_have_prove_nothing(make_id, tmp_path):
    class Numbered(sources.ClockStream):
        def __iter__(self):
            for number, sample in enumerate(super().__iter__()):
                yield {"row": float(sample["row"]), "id": make_id(number)}

    def make(_):
        return DataLoader(Numbered(24, 0, 1), 2)

    whole = read("single", make, lb.ExactResume(), saving_after([6], tmp_path), max_epochs=1)
    assert_starts_again("single", make, whole, tmp_path, 6, max_epochs=1)


def test_a_checked_loader_starts_again_cleanly_beside_one_that_cannot_be_repeated(tmp_path):
    class Joining(Reader):
        def training_step(self, batches, index):
            return super().training_step({"row": torch.cat([batch["row"] for batch in batches])}, index)

    def make(_):
        return DataLoader(Table(range(100, 124)), 2), DataLoader(sources.ClockStream(24, 0, 1), 2)

    whole = read("single", make, lb.ExactResume(), saving_after([6], tmp_path), max_epochs=1, kind=Joining)
    assert_starts_again("single", make, whole, tmp_path, 6, max_epochs=1, kind=Joining)


@dataclass(slots=True)
class Slotted:
    row: torch.Tensor
    noise: torch.Tensor

    def get(self, name, _):
        return getattr(self, name)


class IteratingOverRows(Mapping):
    """So does a TensorDict."""

    def __init__(self, **fields):
        self.fields = fields

    def keys(self):
        return self.fields.keys()

    def __getitem__(self, name):
        return self.fields[name]

    def __iter__(self):
        return iter(self.fields["row"])

    def __len__(self):
        return len(self.fields["row"])


@pytest.mark.parametrize("kind", [Slotted, IteratingOverRows])
def test_the_check_sees_into_a_batch_of_any_class(kind, tmp_path):
    class Unmoved(Reader):
        def transfer_batch_to_device(self, batch, *_):
            return batch

    def make(_):
        return DataLoader(sources.ClockStream(24, 0, 1), 2, collate_fn=lambda rows: kind(**default_collate(rows)))

    whole = read("single", make, lb.ExactResume(), saving_after([6], tmp_path), max_epochs=1, kind=Unmoved)
    assert_starts_again("single", make, whole, tmp_path, 6, max_epochs=1, kind=Unmoved)


class WithAPointer(IterableDataset):
    row = 0

    def __iter__(self):
        while True:
            self.row += 1
            yield sources.noisy(self.row)


class WithAnIterator(IterableDataset):
    def __init__(self):
        self.rows = itertools.count()

    def __iter__(self):
        return map(sources.noisy, self.rows)


class WithALateIterator(IterableDataset):
    """Each pass takes six samples, and so ends by itself. No sample has an id."""

    rows = None

    def __iter__(self):
        self.rows = self.rows or itertools.count(0.0)
        return map(sources.noisy, itertools.islice(self.rows, 6))


class WrappingAnIterator(IterableDataset):
    """Its iterator lies two wrappers down, and the rows come round again."""

    def __init__(self):
        self.inner = ChainDataset([WithAnIterator()])
        self.inner.datasets[0].rows = itertools.cycle(range(7))

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("stream", [WithAPointer, WithAnIterator, WithALateIterator, WrappingAnIterator])
def test_an_endless_stream_goes_on_from_one_limited_epoch_to_the_next(stream, tmp_path):
    options = {"limit_train_batches": 1.0 if stream is WithALateIterator else 3, "max_epochs": 3}
    assert not assert_both_rules(lambda _: DataLoader(stream(), 2), tmp_path, (3, 4, 6, 7), **options)


class Renewing(IterableDataset):
    """It keeps its iterator, but makes a new one for each pass."""

    def __init__(self, get_seed):
        self.get_seed, self.rows, self.loaded = get_seed, iter(()), itertools.count().__next__

    def __iter__(self):
        self.rows = iter(random.Random(self.get_seed()).sample(range(1000), 8))
        for row in self.rows:
            self.loaded()
            yield {"row": row}


@pytest.mark.parametrize(("counter", "stop"), [("global_step", 2), ("global_step", 6), (None, 18), (None, 20)])
def test_a_wrapped_stream_that_renews_its_iterator_resumes_without_its_earlier_epochs(counter, stop, tmp_path):
    streams = []

    def make(module):
        trainer = module.trainer
        streams.append(Renewing(lambda: getattr(trainer, counter) if counter else random.random()))
        return DataLoader(ChainDataset(streams[-1:]), 2)

    whole = read("single", make, lb.ExactResume(), saving_after([stop], tmp_path), max_epochs=6)
    assert_resumes_exactly("single", make, whole, tmp_path, stop, max_epochs=6)
    assert counter or streams[-1].loaded() < 3 * 8


@pytest.mark.parametrize("drawer", ["training_step", "collate_fn"])
def test_a_stream_that_refers_to_the_model_leaves_its_generator_exact(drawer, tmp_path):
    class Collating(Reader):
        def __init__(self, make):
            super().__init__(make)
            self.generator = random.Random(1)

        def with_noise(self, batch, where):
            return batch | {"noise": self.generator.random()} if where == drawer else batch

        def collate(self, samples):
            return self.with_noise(default_collate(samples), "collate_fn")

        def training_step(self, batch, index):
            return super().training_step(self.with_noise(batch, "training_step"), index)

    def make(module):
        return DataLoader(sources.Stream(8, 0, 1), 2, collate_fn=module.collate)

    assert_both_rules(make, tmp_path, (2, 4, 6), kind=Collating)


def on_the_card(samples):
    return {name: values.float().cuda() for name, values in default_collate(samples).items()}


@on_devices("cuda")
def test_batches_on_a_gpu_are_checked_too(tmp_path):
    def make(_, stream=sources.Continuing):
        return DataLoader(stream(48, 0, 1), 2, collate_fn=on_the_card)

    assert not assert_both_rules(make, tmp_path, (3, 20), max_epochs=1)
    make = partial(make, stream=sources.ClockStream)
    whole = read("single", make, lb.ExactResume(), saving_after([6], tmp_path), max_epochs=1)
    assert_starts_again("single", make, whole, tmp_path, 6, max_epochs=1)


@on_devices("cuda")
def test_and_the_host_waits_only_for_the_first_of_them():
    batches, totals = [{"row": torch.full((2,), float(row), device="cuda")} for row in range(24)], []

    def note(*_):
        totals.append(sum(count for place, count in waits.items() if "callbacks/resume/checksums" in (place or "")))

    with standin.host_waits() as waits:
        read(
            "single",
            lambda _: (each for each in batches),
            lb.ExactResume(),
            at("on_train_batch_end", note),
            max_epochs=1,
        )
    assert totals[8] == totals[-1]


@pytest.mark.parametrize("name", ["stamped", "WithAPointer"])
@on_engines("ddp")
def test_two_ranks_go_on_together(engine, name, tmp_path):
    def make(module):
        rows = sources.Stream(16, module.global_rank, 2) if name == "stamped" else WithAPointer()
        return DataLoader(rows, collate_fn=stamping("seconds") if module.global_rank else None)

    whole = read(engine, make, lb.ExactResume(), saving_after([6], tmp_path), limit_train_batches=4)
    assert_resumes_exactly(engine, make, whole, tmp_path, 6, limit_train_batches=4)
