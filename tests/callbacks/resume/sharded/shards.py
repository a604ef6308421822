"""Shards to read, and the steps that the manual promises for them."""

import random
from collections import Counter
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.callbacks.resume.reading import read
from tests.support.running import from_all_ranks

READS = Counter()
"""The samples that this process has read of each shard."""


def sample(shard, number):
    READS[shard] += 1
    noise = torch.rand(()).item() + random.random() + np.random.rand()
    return {"row": 10_000 * shard + number, "noise": noise}


def plain(lengths, shard, _):
    """It has no state."""
    return (sample(shard, number) for number in range(lengths[shard]))


class Stateful:
    def __init__(self, lengths, shard, _):
        self.length, self.shard, self.next = lengths[shard], shard, 0

    def __iter__(self):
        while self.next < self.length:
            self.next += 1
            yield sample(self.shard, self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def loader_of(lengths, batch_size, *, kind=plain, shuffle=0, **options):
    """What `read` takes."""
    stream = lb.ShardedStream(partial(kind, lengths), len(lengths), shuffle=shuffle)
    return lambda _: DataLoader(stream, batch_size, **options)


def train(engine, make, *callbacks, **options):
    return read(engine, make, lb.ExactResume(), *callbacks, **options)


def promised_steps(lengths, size):
    """The rows of each step of an epoch with no shuffle."""
    rows = [10_000 * shard + row % length for row in range(max(lengths)) for shard, length in enumerate(lengths)]
    return [sorted(rows[start : start + size]) for start in range(0, len(rows), size)]


def steps_of(ranks, accumulation):
    """The rows of each step with their noise, from the batches that each rank has seen."""
    steps = []
    for epoch in sorted({batch.epoch for batch in ranks[0]}):
        own = [[batch for batch in seen if batch.epoch == epoch] for seen in ranks]
        for start in range(0, len(own[0]), accumulation):
            batches = [batch for seen in own for batch in seen[start : start + accumulation]]
            steps.append(sorted(pair for batch in batches for pair in zip(batch.rows, batch.noise, strict=True)))
    return steps


def steps_on_all_ranks(model, accumulation=1):
    return steps_of(from_all_ranks(model.seen), accumulation)


def rows_of(steps):
    return [[row for row, _ in step] for step in steps]
