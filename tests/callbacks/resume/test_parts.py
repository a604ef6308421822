"""The checksum of a batch, the way back from a trial, and a feed that no Trainer drives."""

import random
import threading
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ballast.callbacks.resume.checksums import checksum_of_batches, checksum_of_indices
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.callbacks.resume.feed import Setting
from lightning_ballast.callbacks.resume.indexed import IndexedFeed
from lightning_ballast.callbacks.resume.streams import StreamFeed
from lightning_ballast.callbacks.resume.undo import Undo
from tests.callbacks.resume import sources
from tests.support.shuffled import stateful


@dataclass
class Clip:
    number: int
    lock: object = None


BATCHES = {
    "tensor": lambda n: torch.arange(10_000).add(n).view(100, 100).t(),
    "bfloat16": lambda n: torch.full((3,), n, dtype=torch.bfloat16, requires_grad=True),
    "array": lambda n: np.full((2, 3), n, dtype=np.float64),
    "objects": lambda n: np.array([f"clip {n}", None], dtype=object),
    "nested": lambda n: {"a": [(0, b"%d" % n)], "b": None},
    "dataclass": lambda n: [Clip(n, threading.Lock())],
    "beside what cannot be read": lambda n: (torch.eye(2).to_sparse(), torch.ones(2, device="meta"), n + 0.5),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_checksum_tells_batches_apart(name):
    first, again, other = (checksum_of_batches([BATCHES[name](number)]) for number in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/scratch/job-1/clip.wav", "/scratch/job-2/clip.wav"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (torch.tensor([0.3]), torch.tensor([0.3]).nextafter(torch.ones(1))),
    ],
    ids=["folder", "order of keys", "last bit"],
)
def test_and_passes_over_what_differs_between_jobs(first, second):
    assert checksum_of_batches([first]) == checksum_of_batches([second])


def test_the_checksum_of_indices_does_not_depend_on_the_batches():
    indices = [3, np.int64(-1), "key", 7, 8]
    assert checksum_of_indices(indices, 0) == checksum_of_indices(indices[3:], checksum_of_indices(indices[:3], 0))


def test_a_trial_is_taken_back_in_place():
    sampler = sources.OwnGenerator(5)
    sampler.buckets, sampler.array, sampler.inner = [[1, 2]], np.arange(3), Clip(1)
    rows, expected, undo = sampler.rows, sources.OwnGenerator(5).order(), Undo([sampler])
    list(sampler)
    for part in (rows, sampler.buckets[0]):
        part.reverse()
    sampler.array[0], sampler.inner.number, sampler.added = 9, 5, True
    assert undo.sees_a_memory()
    undo()
    assert sampler.rows is rows
    assert (sampler.order(), sampler.buckets, sampler.array[0], sampler.inner.number) == (expected, [[1, 2]], 0, 1)
    assert not hasattr(sampler, "added")
    assert not undo.sees_a_memory()


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_plain_loop_can_read_a_feed_and_resume_it(is_stream):
    def new_feed():
        random.seed()
        if is_stream:
            return StreamFeed(DataLoader(sources.Buffered(20, 0, 1), 2), 0, Setting(seed=1))
        loader = DataLoader(sources.Table(range(20)), 2, sampler=sources.Lazy(20))
        return IndexedFeed(loader, loader, 0, Setting(seed=1))

    first, second = new_feed(), new_feed()
    first.begin_epoch(0)
    assert len(list(islice(first, 4))) == 4
    second.expect(first.export(first.place))
    assert second.resume(trusts_state=False) == "proven"
    rest = list(second)
    assert len(rest) == 6
    torch.testing.assert_close(rest, list(first), atol=0, rtol=0)


def test_a_position_with_no_checksum_and_only_torchdatas_count_is_read_forward():
    """Format 2 has saved that count as the loader's state."""
    loader = stateful(sources.Stream(20, 0, 1), 2)
    assert len(list(islice(loader, 4))) == 4
    latest = {"state": loader.state_dict(), "generators": {}, "offset": 4, "checksum": 0, "random": None}
    feed = StreamFeed(stateful(sources.Stream(20, 0, 1), 2), 0, Setting())
    feed.expect({"position": Position(offset=4, head=None).export(), "latest": latest})
    assert feed.resume(trusts_state=False) == "proven"
    assert next(feed)["row"].tolist() == [8, 9]
