"""The order in which a map-style loader's samples come in one pass. It follows from a seed."""

import copy
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_ballast.callbacks.resume.feed import length_of
from lightning_ballast.core.generators import derive, seed_host

_CHUNK = 4096


class Order:
    """Its items are indices, or whole batches of them where only the user's batch sampler can form those."""

    def __init__(self, loader: DataLoader[Any], *, may_share_out: bool) -> None:
        batcher: Any = loader.batch_sampler
        sampler: Any = loader.sampler if batcher is None else getattr(batcher, "sampler", None)
        has_stock_batches = batcher is None or _is_stock(batcher, "BatchSampler")
        is_distributed = _is_stock(sampler, "DistributedSampler", "StatefulDistributedSampler")
        has_own_share = hasattr(sampler, "num_replicas") or hasattr(batcher, "num_replicas")
        self.is_shared_out = (is_distributed and has_stock_batches) or (may_share_out and not has_own_share)
        """Whether it is one order for all ranks. If not, it is this rank's own."""
        self.has_batches = batcher is not None and not (has_stock_batches and self.is_shared_out)
        self.source: Any = batcher if self.has_batches else sampler
        self.batch_size: int = 1 if self.has_batches or batcher is None else batcher.batch_size
        self.drops_last = bool(getattr(batcher, "drop_last", False) or getattr(sampler, "drop_last", False))
        self._size = length_of(loader.dataset) if is_distributed and not self.has_batches else None
        self._shuffles = self._size is not None and self.source.shuffle
        if _is_stock(self.source, "RandomSampler") and not self.source.replacement and self.is_shared_out:
            self._shuffles = len(self.source) == len(self.source.data_source)
            self._size = len(self.source) if self._shuffles else None
        elif _is_stock(self.source, "SequentialSampler"):
            self._size = len(self.source)
        self.is_sequential = self._size is not None and not self._shuffles
        stateless = ("SequentialSampler", "RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler")
        is_stateless = (is_distributed or _is_stock(sampler, *stateless)) and getattr(
            sampler, "generator", None
        ) is None
        self.may_remember = self._size is None and not (has_stock_batches and is_stateless)
        """Whether an order may depend on the earlier ones, as when a sampler shuffles its own list again and again."""

    @property
    def length(self) -> int | None:
        return length_of(self.source) if self._size is None else self._size

    def draw(self, seed: int) -> Iterator[Any]:
        if self._size is not None and not self._shuffles:
            return iter(range(self._size))
        if self._size is not None:
            order = torch.randperm(self._size, generator=torch.Generator().manual_seed(seed))
            return chain.from_iterable(chunk.tolist() for chunk in order.split(_CHUNK))
        seed_host(seed)
        # A sampler draws from the global generators, which loading a sample seeds anew. So it runs ahead.
        items = map(copy.copy, self.source) if self.has_batches else iter(self.source)  # It may reuse its list.
        if (length := self.length) is None:
            return self._in_chunks(items, seed)
        # One more lets the sampler run to its end, unless it has none.
        return iter(list(islice(items, length + 1))[:length])

    def _in_chunks(self, items: Iterator[Any], seed: int) -> Iterator[Any]:
        for number in count():
            seed_host(derive(seed, number))
            if not (chunk := list(islice(items, _CHUNK))):
                return
            yield from chunk


def _is_stock(sampler: object, *kinds: str) -> bool:
    """Whether it is of exactly such a class of torch's or torchdata's."""
    return type(sampler).__name__ in kinds and type(sampler).__module__.startswith(("torch.", "torchdata."))
