"""A source that gives each sample only once loses none to a check, in a whole run or in a resume."""

import itertools
import multiprocessing
import queue
import random
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_ballast as lb
from tests.callbacks.resume import sources
from tests.callbacks.resume.reading import assert_resumes_exactly, read, resume, saving_after
from tests.support.running import on_engines
from tests.support.shuffled import stateful


def filled_queue():
    rows = queue.SimpleQueue()
    for row in range(200):
        rows.put(row)
    return rows


class FromAServer(IterableDataset):
    """Nothing in it shows that it is live."""

    def __init__(self, rows):
        self.fetch = lambda: rows.get_nowait()

    def __iter__(self):
        return (sources.noisy(self.fetch()) for _ in range(8))


class SizedServer(FromAServer):
    def __len__(self):
        return 8


class CountingServer(FromAServer):
    """A stream that counts its passes may need the earlier ones replayed, so a resume tries that."""

    def __init__(self, rows):
        super().__init__(rows)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


class SizedCountingServer(CountingServer, SizedServer):
    pass


class Client:
    """It fetches a pass's rows at once."""

    def __init__(self, rows):
        self.connection, self.fetched = rows, []

    def __call__(self):
        self.fetched += [] if self.fetched else [self.connection.get_nowait() for _ in range(8)]
        return self.fetched.pop(0)


class FromAClient(CountingServer):
    def __init__(self, rows):
        self.fetch, self.passes = Client(rows), 0


class FromAQueue(IterableDataset):
    def __init__(self, rows):
        self.rows, self.passes = rows, 0

    def __iter__(self):
        self.passes += 1
        return (sources.noisy(self.rows.get_nowait()) for _ in range(8))


class SizedQueue(FromAQueue):
    def __len__(self):
        return 8


class FromAConsumer(IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows.get_nowait, None)

    def __len__(self):
        return 8

    def __iter__(self):
        return map(sources.noisy, itertools.islice(self.rows, 8))


class CountingConsumer(FromAConsumer):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


class IgnoringTheIndex(Dataset):
    def __init__(self, rows):
        self.rows, self.generator = rows, random.Random(0)

    def __len__(self):
        return 8

    def __getitem__(self, _):
        return {"row": self.rows.get_nowait(), "noise": self.generator.random()}


class IgnoringItForAServer(IgnoringTheIndex):
    def __init__(self, rows):
        self.fetch, self.generator = lambda: rows.get_nowait(), random.Random(0)

    def __getitem__(self, _):
        return {"row": self.fetch(), "noise": self.generator.random()}


def rows_of(model):
    return [row for batch in model.seen for row in batch.rows]


@pytest.mark.parametrize(
    ("loader", "kind"),
    [
        *((DataLoader, kind) for kind in (FromAServer, FromAQueue, SizedQueue, FromAConsumer, IgnoringTheIndex)),
        *((DataLoader, kind) for kind in (SizedServer, CountingServer, SizedCountingServer, CountingConsumer)),
        *((DataLoader, kind) for kind in (FromAClient, IgnoringItForAServer)),
        (stateful, SizedQueue),
    ],
    ids=lambda each: each.__name__,
)
def test_all_that_is_taken_from_it_is_trained_on(loader, kind, tmp_path):
    rows, stops = filled_queue(), (2, 8, 10)

    def make(_):
        return loader(kind(rows), 2)

    trained = rows_of(read("single", make, lb.ExactResume(), saving_after(stops, tmp_path), max_epochs=3))
    assert trained == [*range(24)]
    for stop in stops:
        trained += rows_of(resume("single", make, tmp_path, stop, max_epochs=3)[0])
        assert trained == [*range(200 - rows.qsize())], f"after {stop} batches"


class LongServer(SizedServer):
    def __len__(self):
        return 24

    def __iter__(self):
        return (sources.noisy(self.fetch()) for _ in range(24))


class WithAStateThatRewindsNothing(LongServer):
    def state_dict(self):
        return {"topic": "rows"}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("loader", "kind"), [(stateful, LongServer), (DataLoader, WithAStateThatRewindsNothing)])
@on_engines("single", "ddp")
def test_so_is_all_that_a_state_has_led_to(engine, loader, kind, tmp_path):
    rows, options = filled_queue(), {"max_epochs": 1, "accumulate_grad_batches": 2}

    def make(_):
        return loader(kind(rows), 1)

    trained = rows_of(read(engine, make, lb.ExactResume(), saving_after([20], tmp_path), **options))
    model, restarts = resume(engine, make, tmp_path, 20, **options)
    assert trained + rows_of(model) == [*range(200 - rows.qsize())]
    assert (len(model.seen) >= 24, len(restarts), model.validations) == (True, 1, [model.global_step])


@pytest.mark.parametrize("limit", [4, 20])
@pytest.mark.parametrize("loader", [DataLoader, stateful])
def test_also_at_the_end_of_a_limited_epoch(loader, limit, tmp_path):
    rows = filled_queue()

    def make(_):
        return loader(WithAStateThatRewindsNothing(rows), 1)

    saver = saving_after([limit], tmp_path)
    trained = rows_of(read("single", make, lb.ExactResume(), saver, max_epochs=1, limit_train_batches=limit))
    trained += rows_of(resume("single", make, tmp_path, limit, limit_train_batches=limit)[0])
    assert trained == [*range(2 * limit)]


class SamplingFromAServer:
    def __init__(self, rows):
        self.fetch = lambda: rows.get_nowait()

    def __len__(self):
        return 35

    def __iter__(self):
        return (self.fetch() for _ in range(35))


def test_and_all_that_a_sampler_has_taken_from_it(tmp_path):
    rows = filled_queue()

    def make(_):
        return DataLoader(sources.Table(range(200)), 3, sampler=SamplingFromAServer(rows))

    trained = rows_of(read("single", make, lb.ExactResume(), saving_after([2], tmp_path), max_epochs=1))
    model, restarts = resume("single", make, tmp_path, 2, max_epochs=1)
    assert trained + rows_of(model) == [*range(200 - rows.qsize())]
    assert (len(restarts), model.validations) == (1, [model.global_step])


def test_and_all_that_persistent_workers_have_loaded_ahead(tmp_path):
    taken = multiprocessing.get_context("fork").Value("i")

    def fetch():
        taken.value += 1
        return taken.value

    def make(_):
        rows = SizedServer(SimpleNamespace(get_nowait=fetch))
        return DataLoader(rows, 2, persistent_workers=True, **sources.forked(1))

    trained = rows_of(read("single", make, lb.ExactResume(), saving_after([4, 6], tmp_path)))
    for stop in (4, 6):
        trained += rows_of(resume("single", make, tmp_path, stop)[0])
        assert trained == [*range(1, taken.value + 1)]


class Popping(IgnoringTheIndex):
    def __getitem__(self, _):
        return {"row": self.rows.pop(), "noise": self.generator.random()}


class BehindAClient(IgnoringTheIndex):
    """It connects in its first sample, and makes one more generator there."""

    def __init__(self, rows):
        super().__init__(None)
        self.connect = lambda: rows.pop

    def __getitem__(self, _):
        if self.rows is None:
            self.rows, self.late = self.connect(), random.Random()
        return {"row": self.rows(), "noise": self.generator.random() + self.late.random()}


@pytest.mark.parametrize("kind", [Popping, BehindAClient])
def test_a_run_that_never_stops_loads_nothing_that_lightning_would_not(kind):
    def taken(*callbacks):
        rows = list(range(20))
        return rows_of(read("single", lambda _: DataLoader(kind(rows), 2), *callbacks)), rows

    assert taken(lb.ExactResume()) == taken() == ([*range(19, 3, -1)], [0, 1, 2, 3])


class ShufflingInPlace(sources.Stream):
    def __init__(self):
        super().__init__(12, 0, 1)
        self.rows = list(range(12))

    def order(self):
        random.shuffle(self.rows)
        return self.rows


class WithAQueueOfItsOwn(sources.CountingStream):
    def __init__(self):
        super().__init__(12, 0, 1)
        self.prefetched = queue.Queue()


@pytest.mark.parametrize("kind", [ShufflingInPlace, WithAQueueOfItsOwn])
def test_a_stream_with_a_memory_is_not_taken_for_a_live_one(kind, tmp_path):
    def make(_):
        return DataLoader(kind(), 3)

    stops = (8, 10)
    whole = read("single", make, lb.ExactResume(), saving_after(stops, tmp_path), max_epochs=3)
    for stop in stops:
        assert_resumes_exactly("single", make, whole, tmp_path, stop, max_epochs=3)
