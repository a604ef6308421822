"""Loads the batches of a map-style dataset, with the generators seeded for each sample."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info

from lightning_ballast.callbacks.resume.first_uses import Request
from lightning_ballast.callbacks.resume.setting_up import may_set_itself_up
from lightning_ballast.core.generators import (
    derive,
    fingerprint,
    is_on_the_host,
    seed_host,
    seeding_new_generators,
    set_seed_of,
    set_state_of,
    state_of,
)
from lightning_ballast.core.held_generators import HeldGenerators
from lightning_ballast.errors import add_note

_MOST_GENERATORS = 128
"""Seeding more than these would take as long as many a sample does, so they are seeded once for each batch."""
_MOST_SEARCHES = 16
"""An owner that keeps gaining attributes is not searched more often than this in a pass."""
_NAMED_INDICES = 256


class SeededBatches(Dataset[Any]):
    """Stands in for a loader's dataset and its collation, in whichever process loads.

    It is indexed with a request. It gives that request's seed, the batch, and the number of the worker if the batch was
    a first use there.
    """

    def __init__(self, ordered: DataLoader[Any], prepared: DataLoader[Any]) -> None:
        """The first loader has the dataset and the order, and the second the settings."""
        self._dataset: Any = ordered.dataset
        self._has_batches = ordered.batch_sampler is not None
        self._collate_fn, self._start_worker = prepared.collate_fn, prepared.worker_init_fn
        self._has_workers = prepared.num_workers > 0
        self._owners: dict[int, _Owner] = {}
        self._in_use: dict[int, _Owner] = {}
        """Those that the running batch has used."""
        self._borrowed: dict[int, tuple[Any, Any]] = {}
        """The generators that have been seeded, each with the state that it had before."""
        self.used: set[int] = set()
        """The ids of the datasets, parts, `collate_fn` and generators that have had their first use."""
        self._is_first_use = False
        self.seeds_held_generators = True

    def begin_pass(self) -> None:
        """The dataset may have been given other transforms since the last one."""
        self._owners = {}

    def start_worker(self, number: int) -> None:
        """The `worker_init_fn` of the loader that reads. The user's code still finds its own dataset in the worker."""
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._start_worker is not None:
            self._start_worker(number)

    def __getitem__(self, request: Request) -> tuple[int | None, Any, int | None]:
        if request.seed is not None and not request.is_replay:
            return request.seed, *self._load_once(request.indices, request.seed)
        if request.seed is not None:
            with suppress(Exception):  # The data may have changed since.
                self._load_once(request.indices, request.seed)
        return None, None, None

    def _load_once(self, indices: Any, seed: int) -> tuple[Any, int | None]:
        self._in_use, self._is_first_use = {}, False
        try:
            with seeding_new_generators(seed):
                batch = self._load(indices, seed)
            made = [id(owner.source) for owner in self._in_use.values() if self._has_made_a_generator(owner)]
        finally:
            while self._borrowed and not self._has_workers:
                set_state_of(*self._borrowed.popitem()[1])
        self.used.update(made)
        return batch, getattr(get_worker_info(), "id", 0) if made or self._is_first_use else None

    def _load(self, indices: Any, first_seed: int) -> Any:
        self._seed_held(self._owner(self._collate_fn, "collate_fn"), first_seed)
        if not self._has_batches:
            (samples,) = self._one_by_one([indices], first_seed)
        elif getattr(self._dataset, "__getitems__", None):
            samples = self._all_at_once(indices, first_seed)
        else:
            samples = self._one_by_one(indices, first_seed)
        try:
            return self._collate_fn(samples)
        except Exception as error:
            add_note(error, f"Ballast: the collation has failed on {named(indices)}.")
            raise

    def _one_by_one(self, indices: Any, first_seed: int) -> list[Any]:
        dataset, samples, may_hold_some = self._dataset, [], True
        for seed, index in enumerate(indices, first_seed):
            may_hold_some = may_hold_some and self._seed_the_dataset(index, seed)
            seed_host(seed)
            try:
                samples.append(dataset[index])
            except Exception as error:
                self._blame(error, index)
                raise
        return samples

    def _all_at_once(self, indices: Any, first_seed: int) -> Any:
        """Seeds for the first sample at once, since a dataset's `__getitems__` need not iterate over the indices."""
        dataset = self._dataset
        self._seed(next(iter(indices), None), first_seed)
        # A dataset's own `__getitems__` may rely on the tensor or the array that the batch sampler has formed.
        can_follow = type(indices) is list or type(dataset) is Subset
        try:
            return dataset.__getitems__(_SeedingIndices.of(indices, first_seed, self._seed) if can_follow else indices)
        except Exception as error:
            for number, index in enumerate(indices):
                if self._fails_alone(indices, number, type(error)):
                    self._blame(error, index)
                    break
            else:
                add_note(error, f"Ballast: the dataset has failed on {named(indices)}, and on none of them alone.")
            raise

    def _fails_alone(self, indices: Any, number: int, kind: type[Exception]) -> bool:
        try:
            self._dataset.__getitems__(indices[number : number + 1])
        except Exception as error:
            return type(error) is kind
        return False

    def _blame(self, error: Exception, index: Any) -> None:
        part, inner = _part_with(self._dataset, index)
        in_part = "" if part is self._dataset else f", which is {plain(inner)} in its {type(part).__name__}"
        add_note(error, f"Ballast: the dataset has failed on the sample with the index {plain(index)}{in_part}.")

    def _seed(self, index: Any, seed: int) -> None:
        self._seed_the_dataset(index, seed)
        seed_host(seed)

    def _seed_the_dataset(self, index: Any, seed: int) -> bool:
        """Seeds the generators that it holds for this sample, and tells whether it holds any at all."""
        owner = self._owner(self._dataset, "dataset")
        if holds_some := bool(owner.offsets):
            owner = self._owner(_part_with(self._dataset, index)[0], "dataset")
        self._seed_held(owner, seed)
        return holds_some

    def _seed_held(self, owner: "_Owner", seed: int) -> None:
        """A first use finds the generators as the user has left them.

        A table or a split that it draws is then the same in each worker, rank and resume. A generator that several
        parts share is found so only once, or all their first samples would get the same numbers.
        """
        was_in_use, self._in_use[id(owner)] = id(owner) in self._in_use, owner
        if not (self.seeds_held_generators and owner.offsets) or (was_in_use and len(owner.offsets) > _MOST_GENERATORS):
            return
        if is_first_use := id(owner.source) not in self.used and owner.may_set_itself_up:
            self.used.add(id(owner.source))
            self._is_first_use = True
        for path, generator in owner.held.by_name().items():
            if path in owner.offsets and is_first_use and id(generator) not in self.used:
                self.used.add(id(generator))
                set_state_of(generator, self._borrow(generator))
            elif path in owner.offsets:
                self._borrow(generator)
                set_seed_of(generator, seed + owner.offsets[path])

    def _owner(self, source: Any, name: str) -> "_Owner":
        if (owner := self._owners.get(id(source))) is None:
            owner = self._owners[id(source)] = _Owner(source, name)
            self._adopt_generators(owner)
        return owner

    def _has_made_a_generator(self, owner: "_Owner") -> bool:
        """It searches an owner again after its first batch, and when an attribute has been added or filled."""
        if owner.searches > 1 and (owner.searches >= _MOST_SEARCHES or not owner.held.may_have_grown()):
            return False
        owner.search()
        return self._adopt_generators(owner)

    def _adopt_generators(self, owner: "_Owner") -> bool:
        """Generators that the user has seeded alike, as for an image and its mask, keep drawing the same numbers."""
        by_state: dict[int, int] = {}
        for path, generator in owner.held.by_name().items():
            if path not in owner.offsets and (is_on_the_host(generator) or not self._has_workers):
                owner.offsets[path] = by_state.setdefault(fingerprint(self._borrow(generator)), derive(path))
        return bool(by_state)

    def _borrow(self, generator: Any) -> Any:
        if id(generator) not in self._borrowed:
            self._borrowed[id(generator)] = generator, state_of(generator)
        return self._borrowed[id(generator)][1]


class _Owner:
    """A dataset or a `collate_fn`, with its generators."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self._name, self.searches = source, name, 0
        self.offsets: dict[str, int] = {}
        """What is added to a sample's seed for each of them."""
        self.search()

    @cached_property
    def may_set_itself_up(self) -> bool:
        return may_set_itself_up(self.source, self.held)

    def search(self) -> None:
        self.held = HeldGenerators({self._name: self.source})
        self.searches += 1


class _SeedingIndices(list[Any]):
    """A batch's indices. If a dataset takes them one at a time, each seeds the generators for its own sample."""

    seed: Callable[[Any, int], None] | None = None
    first_seed = 0

    @classmethod
    def of(cls, indices: Any, first_seed: int, seed: Callable[[Any, int], None]) -> "_SeedingIndices":
        own = cls(indices)
        own.seed, own.first_seed = seed, first_seed
        return own

    def __iter__(self) -> Iterator[Any]:
        seed, self.seed = self.seed, None  # A second loop over them must not get the same numbers again.
        return super().__iter__() if seed is None else self._seeding(seed)

    def _seeding(self, seed: Callable[[Any, int], None]) -> Iterator[Any]:
        yield from self[:1]
        for number, index in enumerate(self[1:], self.first_seed + 1):
            seed(index, number)
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def plain(index: Any) -> Any:
    """A sampler may give numpy's numbers, tensors, lists of indices, or keys of any kind."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, list | tuple):
        return [plain(each) for each in index]
    return index if isinstance(index, int) else str(index)


def named(indices: Any) -> str:
    """The samples of a batch, as a message names them."""
    if not isinstance(indices := plain(indices), list):
        return f"the sample with the index {indices}"
    more = f" and {len(indices) - _NAMED_INDICES} more" * (len(indices) > _NAMED_INDICES)
    return f"the samples with the indices {indices[:_NAMED_INDICES]}{more}"


def _part_with(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset that holds a sample, inside torch's `ConcatDataset` and `Subset`, and the sample's index there."""
    while isinstance(index, Integral) and int(index) >= 0:
        if type(dataset) is Subset and int(index) < len(dataset):
            dataset, index = dataset.dataset, int(dataset.indices[int(index)])
        elif type(dataset) is ConcatDataset and int(index) < len(dataset):
            number = bisect_right(dataset.cumulative_sizes, int(index))
            dataset, index = dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0)
        else:
            break
    return dataset, index
