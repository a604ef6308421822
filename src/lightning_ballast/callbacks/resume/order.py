"""The order of a map-style DataLoader: whose it is, and how it is drawn."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from lightning_ballast.callbacks.resume.feed import Setting, has_state, length_of
from lightning_ballast.core.generators import seed_host

CHUNK = 4096


class Order:
    """The order of a map-style loader. Its items are indices, or whole batches that a batch sampler has formed."""

    def __init__(self, loader: DataLoader[Any], setting: Setting, *, may_share_out: bool) -> None:
        self.loader, batcher = loader, loader.batch_sampler
        sampler: Any = loader.sampler if batcher is None else getattr(batcher, "sampler", None)
        self.has_stock_batches = has_stock_batches = batcher is None or _is_stock(batcher, "BatchSampler")
        is_distributed = has_stock_batches and _is_stock(sampler, "DistributedSampler", "StatefulDistributedSampler")
        is_distributed = is_distributed and (sampler.rank, sampler.num_replicas) == (setting.share, setting.shares)
        self.has_own_share = hasattr(sampler, "num_replicas") or hasattr(batcher, "num_replicas")
        self.is_shared_out = is_distributed or (may_share_out and not self.has_own_share)
        """Whether it is one order for all ranks. If not, it is this rank's own."""
        self.has_batches = batcher is not None and not (has_stock_batches and self.is_shared_out)
        self.source: Any = batcher if self.has_batches else sampler
        self.keeper = next(filter(has_state, (self.source, sampler)), None)
        self.drops_short_batch = not self.has_batches and getattr(batcher, "drop_last", False)
        self.drops_uneven_rest = is_distributed and sampler.drop_last
        self.shuffles = sampler.shuffle if is_distributed else _is_stock(self.source, "RandomSampler")
        self._rows = sampler.dataset if is_distributed else None
        if self.is_shared_out and _is_stock(self.source, "SequentialSampler", "RandomSampler"):
            is_plain = len(sampler) == len(sampler.data_source) and not getattr(sampler, "replacement", False)
            self._rows = sampler if is_plain else None
        stock = ("SequentialSampler", "RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler")
        self.is_torchs = has_stock_batches and (is_distributed or _is_stock(sampler, *stock, "DistributedSampler"))
        # Lightning builds a loader anew around a DistributedSampler, and of these kinds it keeps no more.
        self.is_rebuilt = not has_stock_batches or (
            self.size is None and sampler is loader.sampler and isinstance(sampler, RandomSampler | SequentialSampler)
        )
        self.is_sequential = self.size is not None and _is_stock(self.source, "SequentialSampler")

    @property
    def size(self) -> int | None:
        """That of a plain range or shuffle, which is drawn here and not by the sampler. A hook may change it."""
        return None if self._rows is None else len(self._rows)

    @property
    def length(self) -> int | None:
        return length_of(self.source) if self.size is None else self.size

    def draw(self, seed: int) -> Iterable[Any]:
        if (size := self.size) is not None and not self.shuffles:
            return range(size)
        if size is not None:
            order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
            return chain.from_iterable(order[at : at + CHUNK].tolist() for at in range(0, size, CHUNK))
        seed_host(seed)
        if not self.has_batches:
            return self.source
        # A batch sampler may fill the same list again, and an iterator can be read only once.
        return (list(batch) if isinstance(batch, Iterator) else copy.copy(batch) for batch in self.source)


def _is_stock(sampler: object, *kinds: str) -> bool:
    """Whether it is of exactly such a class of torch's or torchdata's."""
    return type(sampler).__name__ in kinds and type(sampler).__module__.startswith(("torch.", "torchdata."))
