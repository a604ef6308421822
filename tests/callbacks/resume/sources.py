"""Samplers and streams as people write them. Nothing here uses Ballast."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    get_worker_info,
)


def noisy(row):
    return {"row": row, "noise": torch.rand(()).item() + np.random.rand() + random.random()}


class Table(Dataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return noisy(self.rows[index])


class Permutations:
    """A sampler that shuffles its own list with the global generator, so each order depends on all before it."""

    def __init__(self, count):
        self.rows, self.epoch, self.orders = list(range(count)), 0, 0

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        self.orders += 1
        return iter(self.order())

    def order(self):
        random.shuffle(self.rows)
        return self.rows


class ByEpoch(Permutations):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return random.Random(self.epoch).sample(self.rows, len(self))


class OwnGenerator(Permutations):
    def __init__(self, count):
        super().__init__(count)
        self.generator = np.random.default_rng(5)

    def order(self):
        return self.generator.permutation(self.rows).tolist()


class Counting(Permutations):
    """It counts the epochs by itself."""

    def order(self):
        return random.Random(self.orders).sample(self.rows, len(self))


class Lazy(Permutations):
    """It draws each row only when it is asked for it."""

    def order(self):
        left = self.rows[:]
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class OwnIterator(ByEpoch):
    """`iter` starts it again."""

    def __iter__(self):
        self.left = self.order()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class WithState(Permutations):
    given = skip = 0

    def __iter__(self):
        self.orders += not self.skip
        self.given, self.skip = self.skip, 0
        for row in random.Random(self.orders).sample(self.rows, len(self))[self.given :]:
            self.given += 1
            yield row

    def state_dict(self):
        return {"orders": self.orders, "given": self.given}

    def load_state_dict(self, state):
        self.orders, self.skip = state["orders"], state["given"]


class ByTheClock(Permutations):
    def order(self):
        return random.Random(os.urandom(8)).sample(self.rows, len(self))


class Batches:
    """Batches of one to three rows from a sampler, with no length."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        rows, sizes = (row for row in self.rows), itertools.cycle([1, 2, 3])
        while batch := list(itertools.islice(rows, next(sizes))):
            yield batch


class Reversed(BatchSampler):
    """Lightning builds it anew around its own sampler."""

    def __iter__(self):
        return iter(list(super().__iter__())[::-1])


class Stream(IterableDataset):
    """Each rank and worker takes its share of one order."""

    def __init__(self, count, share, shares):
        self.count, self.share, self.shares, self.passes = count, share, shares, 0

    def order(self):
        return range(self.count)

    def own_rows(self):
        rows, worker = itertools.islice(self.order(), self.share, None, self.shares), get_worker_info()
        return itertools.islice(rows, worker.id, None, worker.num_workers) if worker else rows

    def __iter__(self):
        return map(noisy, self.own_rows())


class Sized(Stream):
    def __len__(self):
        return len(range(self.share, self.count, self.shares))


class Buffered(Stream):
    """The ranks rely on drawing the same numbers all through the pass."""

    def order(self):
        buffer = []
        for row in range(self.count):
            buffer.append(row)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer

    def __iter__(self):
        return ({"row": row, "noise": torch.rand(()).item()} for row in self.own_rows())


class CountingStream(Sized):
    def order(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(self.count), self.count)


class HoldingAGenerator(Stream):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.generator = random.Random(1)

    def order(self):
        return self.generator.sample(range(self.count), self.count)


class Continuing(Stream):
    """It goes on where it was, and starts again when it is used up."""

    place = 0

    def __iter__(self):
        for row in itertools.islice(self.own_rows(), self.place, None):
            self.place += 1
            yield noisy(row)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Forgetful(Stream):
    """Its state omits the rows that it has read ahead."""

    place = skip = 0

    def __iter__(self):
        self.place, self.skip = self.skip, 0
        rows = itertools.islice(self.own_rows(), self.place, None)
        while block := list(itertools.islice(rows, 7)):
            self.place += len(block)
            yield from map(noisy, block[::-1])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.skip = state["place"]


class ClockStream(Stream):
    def own_rows(self):
        rows = list(super().own_rows())
        return random.Random(os.urandom(8)).sample(rows, len(rows))


class SizedClockStream(ClockStream, Sized):
    pass


def forked(workers):
    """A class that is defined inside a test cannot be pickled for a worker."""
    return {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}


def sampled(kind):
    return lambda count, size, *_, **options: DataLoader(Table(range(count)), size, sampler=kind(count), **options)


def streamed(kind):
    return lambda count, size, *share, **options: DataLoader(kind(count, *share), size, **options)


def in_batches(count, *_, drop_last=False, **options):
    return DataLoader(Table(range(count)), batch_sampler=Batches(Permutations(count)), **options)


def rebuilt(count, size, *_, drop_last=False, **options):
    return DataLoader(
        Table(range(count)), batch_sampler=Reversed(RandomSampler(range(count)), size, drop_last), **options
    )


SAMPLERS = (Permutations, ByEpoch, OwnGenerator, Counting, Lazy, WithState)
STREAMS = (Stream, Sized, Buffered, CountingStream, HoldingAGenerator, Continuing, Forgetful)
REPEATABLE = {
    "shuffled": lambda count, size, *_, **options: DataLoader(Table(range(count)), size, shuffle=True, **options),
    "subset": sampled(lambda count: SubsetRandomSampler(range(count), torch.Generator().manual_seed(1))),
    "in-batches": in_batches,
    "OwnIterator": lambda count, *_, drop_last, **options: sampled(OwnIterator)(count, None, **options),
    "rebuilt": rebuilt,
    **{kind.__name__: sampled(kind) for kind in SAMPLERS},
    **{kind.__name__: streamed(kind) for kind in STREAMS},
}
UNREPEATABLE = {"ByTheClock": sampled(ByTheClock), **{k.__name__: streamed(k) for k in (ClockStream, SizedClockStream)}}
