"""How a global batch is split into the ranks' micro-batches, also at the end of an epoch."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from math import isqrt
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_ballast.core import Host
from lightning_ballast.errors import ConfigurationError

_STOCK = ("torch.", "torchdata.", "lightning.", "pytorch_lightning.", "lightning_fabric.")
_NEAREST = 6


class Split:
    """How one run makes up the global batch. It is the host's `Planner`."""

    def __init__(
        self, host: Host, size: int, micro_batch_size: int | None, saved_accumulation: Callable[[], int | None]
    ) -> None:
        self._host, self.size, self._given = host, size, micro_batch_size
        self.needs_the_loaders, self.saved_accumulation = micro_batch_size is None, saved_accumulation
        self.micro_batch, self.accumulation = micro_batch_size or 1, 1
        self.epoch: Epoch | None = None

    def plan(self, loaders: Sequence[Any]) -> int:
        if (size := self._given or (_batch_size_of(loaders[0]) if len(loaders) == 1 else None)) is None:
            cause = f"The training loader, a {type(loaders[0]).__name__}, has no batch size"
            raise ConfigurationError(
                f"{cause if len(loaders) == 1 else 'There are several training loaders'}, so GlobalBatch cannot tell "
                "how many batches make a step. Say how many samples each counts for, with `micro_batch_size`. With "
                "`micro_batch_size=1`, the size is a number of batches."
            )
        self.micro_batch, self.accumulation = size, max(self.size // (size * self._host.data_share[1]), 1)
        return self.accumulation

    @contextmanager
    def reading(self, loaders: Sequence[Any]) -> Iterator[int | None]:
        self.epoch = epoch = Epoch.of(loaders[0]) if len(loaders) == 1 else None
        with nullcontext() if epoch is None else epoch.without_a_mixed_batch():
            yield (epoch and epoch.most_batches(self.accumulation)) or None

    def check(self, loaders: Sequence[Any]) -> None:
        own = (_batch_size_of(loaders[0]) if len(loaders) == 1 else None) or self.micro_batch
        if len(sizes := sorted(set(self._host.group.gather_objects(own)))) > 1:
            raise ConfigurationError(f"The ranks have the batch sizes {sizes}, but GlobalBatch needs one for all.")
        if own != self.micro_batch:
            raise ConfigurationError(
                f"`micro_batch_size` is {self._given}, but the training loader has a batch size of {own}. Remove it."
            )
        _check_division(self.size, own, self._host.data_share[1])
        if self.epoch is not None and self.epoch.most_batches(self.accumulation) == 0:
            raise ConfigurationError(
                f"The training data has fewer samples than a global batch of {self.size}, and `drop_last=True` "
                "drops them all. Use a smaller global batch, or `drop_last=False`."
            )


class Epoch:
    """This rank's part of an epoch, from a DataLoader that cuts a sampler's indices into even batches.

    A `DistributedSampler` repeats samples, so that all ranks have as many. Such a filler is a rank's last sample.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._batch_size = loader, _batch_size_of(loader) or 1
        self._sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        sampler = self._sampler
        self._is_shared_out = isinstance(sampler, DistributedSampler) and _iterates_as_stock(sampler)
        self._drops_the_rest = getattr(loader.batch_sampler, "drop_last", False) or (
            self._is_shared_out and sampler.drop_last
        )

    @classmethod
    def of(cls, loader: Any) -> "Epoch | None":
        """Returns None for any other loader, since nothing is known of its batches."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        batcher: Any = loader.batch_sampler
        if batcher is not None and not (isinstance(batcher, BatchSampler) and _iterates_as_stock(batcher)):
            return None
        sampler = getattr(batcher, "sampler", loader.sampler)
        try:
            is_even = isinstance(sampler, Sized) and len(loader) == len(sampler if batcher is None else batcher)
        except (TypeError, NotImplementedError):
            return None
        return cls(loader) if is_even else None

    def most_batches(self, accumulation: int) -> int | None:
        """With `drop_last`, those of the whole steps. What a loader drops by itself depends on the split."""
        if not self._drops_the_rest:
            return None
        sampler = self._sampler
        on_every_rank = len(sampler.dataset) // sampler.num_replicas if self._is_shared_out else len(sampler)
        return on_every_rank // (self._batch_size * accumulation) * accumulation

    def real_samples(self, number: int) -> int | None:
        """How many samples of this rank's batch with that number are no fillers, if that is known."""
        if number >= len(self._loader) or not (getattr(self._loader, "in_order", True) or not self._loader.num_workers):
            return None
        left = max(self._own_samples() - number * self._batch_size, 0)
        return None if left and self._loader.batch_sampler is None else min(left, self._batch_size)

    @contextmanager
    def without_a_mixed_batch(self) -> Iterator[None]:
        """Leaves out a filler that would share its batch with real samples, since a mean cannot tell them apart.

        One that has a batch to itself stays, so that the ranks run equally many.
        """
        sampler, own = self._sampler, self._own_samples()
        changes: list[tuple[Any, str, Any]] = []
        if own < len(sampler) and not self._drops_the_rest:
            if own % self._batch_size:
                changes = [(sampler, "num_samples", own), (sampler, "total_size", len(sampler.dataset))]
            elif hasattr(self._loader, "in_order"):
                changes = [(self._loader, "in_order", True)]  # Only its place tells that batch from the others.
        with ExitStack() as afterwards:
            for owner, name, value in changes:
                afterwards.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def _own_samples(self) -> int:
        sampler = self._sampler
        if not self._is_shared_out:
            return len(sampler)
        return min(len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)), len(sampler))


def _batch_size_of(loader: Any) -> int | None:
    sizes = (getattr(each, "batch_size", None) for each in (getattr(loader, "batch_sampler", None), loader))
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _check_division(size: int, micro_batch: int, shares: int) -> None:
    """Refuses a split that leaves a rest, and lists those that do not."""
    in_a_round = micro_batch * shares
    if size % in_a_round == 0:
        return
    below = size - size % in_a_round
    ways = [f"a global batch of {_one_of([each for each in (below, below + in_a_round) if each])}"]
    if size % shares == 0:
        ways += [f"a loader's batch size of {_one_of(_divisors(size // shares, near=micro_batch))}"]
    if size % micro_batch == 0:
        ways += [f"{_one_of(_divisors(size // micro_batch, near=shares))} data-parallel ranks"]
    raise ConfigurationError(
        f"A global batch of {size} cannot be made of batches of {micro_batch} on {shares} data-parallel "
        f"rank{'s' * (shares > 1)}. Use {', or '.join(ways)}."
    )


def _iterates_as_stock(sampler: object) -> bool:
    return type(sampler).__iter__.__module__.startswith(_STOCK)  # type: ignore[attr-defined]


def _divisors(number: int, *, near: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    every = {*small, *(number // each for each in small)}
    return sorted(sorted(every, key=lambda each: max(each / near, near / each))[:_NEAREST])


def _one_of(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
