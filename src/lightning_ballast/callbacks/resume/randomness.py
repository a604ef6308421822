"""The random numbers of a run with `ExactResume`.

The global generators are seeded from the place in the run, so they need no saving, and any rank can take over. While a
sample loads, so are those of its dataset. At all other times a generator that the user holds goes its own way, since
the ranks may rely on equal ones, and its state is saved.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import IOBase
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

from lightning_ballast import log, names
from lightning_ballast.core import Run
from lightning_ballast.core.generators import derive, fingerprint, seed_host, set_seed_of, set_state_of, state_of
from lightning_ballast.core.held_generators import HeldGenerators

_MOST_GENERATORS = 128
"""Seeding more than these for each sample would take as long as many a sample does."""

_last_seeds: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()
"""For each model and each seed that the user gave, the seed of its last `fit`."""
_seeds_of_this_worker: "SampleSeeds | None" = None


class RunRandomness:
    """Chooses a run's seed, and saves the generators that the model and the datasets hold."""

    def __init__(self, run: Run, given_seed: int | None, sources: Callable[[], tuple[Sequence[Any], Any, Any]]) -> None:
        """`sources` gives the training loaders as the user made them, the validation loaders, and the data module."""
        self._run, self._given_seed, self._sources = run, given_seed, sources
        self._in_model = self._in_datasets = HeldGenerators({})
        self._at_epoch_start: dict[str, Any] = {}
        self._marked: dict[str, Any] = {}
        self._last_moment = ""
        self._saved_ranks: list[dict[str, Any]] = []
        self._is_same_setup = False
        self._not_restored: set[str] = set()

    def start(self, saved: dict[str, Any] | None) -> tuple[int, int]:
        """Sets the run's seed. It returns that, and a number that is the same on ranks which the user seeded alike."""
        host, given, torchs_seed = self._run.host, self._given_seed, torch.initial_seed()
        (share, shares), last_seeds = host.data_share, _last_seeds.setdefault(host.module, {})
        # Each further `fit` must meet other samples, as it does in a stock run, which uses up torch's generator.
        last = None if given is None else last_seeds.get(given)
        own = given if last is None else derive(last, "next fit")
        if given is None:
            self._run.cleanup.callback(torch.default_generator.manual_seed, derive(torchs_seed, "next fit"))
        ranks = host.group.gather_objects((share, torchs_seed))
        by_share = dict(reversed(ranks))
        seed_class = min(each for each, its_seed in by_share.items() if its_seed == by_share[share])
        if saved is None:
            seed = ranks[0][1] if own is None else own
        else:
            seed, ranks = saved["seed"], saved["ranks"]
            if given is not None and seed not in (given, last, own):
                log.warning(f"The run goes on with its checkpoint's seed {seed}, and not with {given}.")
            # A rank that the checkpoint lacks joins those that the user has seeded like it.
            classes = {rank["share"]: rank["seed_class"] for rank in ranks}
            seed_class = classes.get(share, classes.get(seed_class, seed_class))
            self._saved_ranks = [rank for rank in ranks if "generators" in rank]
            has_same_ranks = len(self._saved_ranks) == saved["world_size"] == host.group.size
            self._is_same_setup = has_same_ranks and len({rank["share"] for rank in ranks}) == shares
        if given is not None:
            last_seeds[given] = seed
        self._run.seeds.set(seed)
        self._last_moment = ""  # The Tuner's trials may have gone before.
        return seed, seed_class

    def mark(self, moment: str) -> None:
        """Notes the states at a moment where a resume can begin. An ordinary step leaves out those of the datasets."""
        if moment in ("first batch", "save") or not self._last_moment:
            before = self._in_datasets.by_name()
            self._search()
            # A dataset that has been made anew since the epoch's start is made anew by a resume too.
            gone = before.items() - self._in_datasets.by_name().items()
            self._at_epoch_start = {k: v for k, v in self._at_epoch_start.items() if (k, before.get(k)) not in gone}
        if moment == "epoch start":  # Its hooks run again for a resumed epoch, and must draw what they drew.
            self._restore("epoch start")
        if moment != "next batch" or self._last_moment == "validation":
            self._marked = self._in_datasets.states()
        self._marked, self._last_moment = self._marked | self._in_model.states(), moment
        if moment == "epoch start":
            self._at_epoch_start = self._marked
        elif self._not_restored:
            self._warn_of(self._not_restored - self._marked.keys())
            self._not_restored = set()

    def export(self) -> dict[str, Any]:
        """This rank's states as they were last marked."""
        return {"epoch start": self._at_epoch_start, "mark": self._marked}

    def restore(self) -> None:
        """Call it on all ranks. The hooks of an epoch's start may still make the generators that it misses."""
        self._search()
        self._not_restored, self._saved_ranks = self._restore("mark"), []
        self._marked = self._in_datasets.states()

    def _search(self) -> None:
        """A training loader's samplers and streams keep their own generators, since those decide its position."""
        (training, validation, data_module), module = self._sources(), self._run.host.module
        loaders, modules = {f"loader {number}": each for number, each in enumerate(training)}, list(module.modules())
        given = {f"{name}.dataset": getattr(each, "dataset", None) for name, each in loaders.items()}
        datasets = {name: each for name, each in given.items() if not isinstance(each, IterableDataset)}
        in_loaders = HeldGenerators(loaders, [*datasets.values(), *modules, data_module])
        skipped, data = [*training, *in_loaders.by_name().values()], datasets | {"validation": validation}
        self._in_datasets = HeldGenerators(data, [*skipped, *modules, data_module])
        parts = {f"model.{path}".rstrip("."): part for path, part in names.named_modules(module)}
        skipped += [*data.values(), *self._in_datasets.by_name().values(), *set(modules).difference(parts.values())]
        self._in_model = HeldGenerators(parts | {"data module": data_module}, skipped)

    def _restore(self, moment: str) -> set[str]:
        """Returns the names of the saved generators that it could not restore."""
        host = self._run.host
        by_share = {rank["share"]: rank["generators"][moment] for rank in self._saved_ranks}
        if self._saved_ranks and self._is_same_setup:
            states = self._saved_ranks[host.group.rank]["generators"][moment]
        else:
            states = self._for_other_ranks(by_share) if any(by_share.values()) else {}
        return states.keys() - self._in_model.restore(states) - self._in_datasets.restore(states)

    def _for_other_ranks(self, by_share: dict[int, dict[str, Any]]) -> dict[str, Any]:
        """A generator that is the same on all ranks stays so. Of any other, a new rank gets a stream of its own."""
        host, held = self._run.host, self._in_model.by_name() | self._in_datasets.by_name()
        share, first = host.data_share[0], next(iter(by_share.values()))
        ranks = host.group.gather_objects({name: fingerprint(state_of(each)) for name, each in held.items()})
        states = dict(by_share.get(share, first))
        for name in states.keys() & held.keys() if share not in by_share else ():
            before = {fingerprint(saved.get(name)) for saved in by_share.values()}
            if len(before) > 1 or len({rank.get(name) for rank in ranks}) > 1:
                set_seed_of(held[name], derive(self._run.seeds.root, name, host.step, share))
                states[name] = state_of(held[name])
        return states

    def _warn_of(self, missing: set[str]) -> None:
        if missing:
            log.warning(
                f"The checkpoint has the state of {names.listed(sorted(missing), 3)}, but no such random generator "
                "exists yet, so this resume is not exact if the run makes one later and draws from it. Make it before "
                "the first batch, as in `setup` or `on_train_start`."
            )


class SampleSeeds:
    """Seeds the generators for each sample of a map-style loader, in the process that loads the sample."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self._start_worker = loader.worker_init_fn
        self._has_workers, self._has_batches = loader.num_workers > 0, loader.batch_sampler is not None
        self._owners: dict[int, _Owner] = {}
        self.holds_none = False
        """Whether it is settled that the dataset holds no generator, as most do not."""
        self._borrowed: dict[int, tuple[Any, Any]] = {}
        """The generators that have been seeded, each with the state that it had before."""
        self._warmed_up: set[int] = set()
        self._passes, self._has_warned = 0, False

    def begin_pass(self) -> None:
        """The dataset may have been given other transforms since the last one."""
        self._owners, self.holds_none = {}, False
        self._passes += 1

    def start_worker(self, worker: int) -> None:
        """The `worker_init_fn` of the loader that reads."""
        global _seeds_of_this_worker
        _seeds_of_this_worker, self._has_warned = self, worker > 0 or self._passes > 1
        if self._start_worker is not None:
            self._start_worker(worker)

    def hand_out(self, indices: Any, first_seed: int) -> Any:
        """Returns what the loader's sampler must yield for a batch, or for an index if the loader forms no batches."""
        return _Parcel(indices, first_seed) if self._has_workers else self.receive(indices, first_seed)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A batch is fetched inside this block. The generators that were borrowed for it are then put back."""
        try:
            yield
        finally:
            while self._borrowed:
                set_state_of(*self._borrowed.popitem()[1])

    def receive(self, indices: Any, first_seed: int) -> Any:
        """Seeds for the first sample at once, since a dataset's `__getitems__` need not iterate over the indices."""
        self._seed_held(self._owner(self._collate_fn, "collate_fn"), first_seed)
        if not self._has_batches:
            self.seed(indices, first_seed)
            return indices
        self.seed(next(iter(indices), None), first_seed)
        # A dataset's own `__getitems__` may rely on the tensor or the array that the batch sampler has formed.
        if type(indices) is not list and hasattr(self._dataset, "__getitems__") and type(self._dataset) is not Subset:
            return indices
        indices = _SeedingIndices(indices)
        indices.seeds, indices.first_seed = self, first_seed
        return indices

    def seed(self, index: Any, seed: int) -> None:
        if not self.holds_none:
            owner = self._owner(part := self._dataset, "dataset")
            self.holds_none = not owner.offsets and not owner.is_new
            if owner.offsets and (part := _part_with(self._dataset, index)) is not self._dataset:
                owner = self._owner(part, "dataset")
            if owner.offsets and index is not None and id(part) not in self._warmed_up:
                self._warmed_up.add(id(part))
                self._warm_up(owner, part, index)
            self._seed_held(owner, seed)
        seed_host(seed)

    def _warm_up(self, owner: "_Owner", part: Any, index: Any) -> None:
        """Loads a sample with the generators as the user has left them, and drops it.

        A table or a split that a dataset draws on its first use is then the same in each worker, rank and resume.
        """
        if holds_an_iterator(part):
            return
        for generator in owner.held.by_name().values():
            if self._can_seed(generator):
                set_state_of(generator, self._borrow(generator))
        dataset = self._dataset
        with suppress(Exception):  # The real load meets the same error, and reports it in the usual way.
            _ = dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else dataset[index]

    def _owner(self, source: Any, name: str) -> "_Owner":
        """It searches before the source's first use, and again before its second for what the first has made."""
        known = self._owners.get(id(source))
        if known is not None and not known.is_new:
            return known
        held, offsets = HeldGenerators({name: source}), {} if known is None else known.offsets
        found = {path: each for path, each in held.by_name().items() if path not in offsets and self._can_seed(each)}
        if found and known is not None:
            self._warn(
                f"{names.listed(found, 3)} is a random generator that is made only when a sample is loaded. It cannot "
                "be seeded for that first use, so a resume is not exact there. Make it in `__init__`."
            )
        # Generators that the user has seeded alike, as for an image and its mask, must keep drawing the same numbers.
        by_state: dict[int, int] = {}
        for path, generator in found.items():
            offsets[path] = by_state.setdefault(fingerprint(self._borrow(generator)), derive(path))
        owner = self._owners[id(source)] = _Owner(held, offsets, is_new=known is None)
        return owner

    def _seed_held(self, owner: "_Owner", seed: int) -> None:
        if len(owner.offsets) > _MOST_GENERATORS:
            self._warn(
                f"The dataset holds {len(owner.offsets)} random generators, which are too many to seed for each "
                "sample, so a resume is not exact. Let its parts share them, or join the parts in a `ConcatDataset`."
            )
            return
        for path, generator in owner.held.by_name().items():
            if path in owner.offsets:
                if not self._has_workers:
                    self._borrow(generator)
                set_seed_of(generator, seed + owner.offsets[path])

    def _can_seed(self, generator: Any) -> bool:
        """A dataset may refer to the model, whose generators on a device a forked worker must not touch."""
        return not (self._has_workers and isinstance(generator, torch.Generator) and generator.device.type != "cpu")

    def _borrow(self, generator: Any) -> Any:
        if id(generator) not in self._borrowed:
            self._borrowed[id(generator)] = generator, state_of(generator)
        return self._borrowed[id(generator)][1]

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(message)


@dataclass
class _Owner:
    """The generators of a dataset or a `collate_fn`."""

    held: HeldGenerators
    offsets: dict[str, int]
    """What is added to a sample's seed for each of them."""
    is_new: bool


@dataclass
class _Parcel:
    """A batch's indices on their way to a worker, which unpickles them just before it loads that batch."""

    indices: Any
    first_seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.indices, self.first_seed)


def _receive(indices: Any, first_seed: int) -> Any:
    if _seeds_of_this_worker is None or get_worker_info() is None:
        return indices
    return _seeds_of_this_worker.receive(indices, first_seed)


class _SeedingIndices(list[Any]):
    """A batch's indices. The loader takes them one at a time, and each seeds the generators for its own sample."""

    seeds: SampleSeeds | None = None
    first_seed = 0

    def __iter__(self) -> Iterator[Any]:
        seeds, self.seeds = self.seeds, None  # A second loop over them must not get the same numbers again.
        return super().__iter__() if seeds is None else self._seeding(seeds)

    def _seeding(self, seeds: SampleSeeds) -> Iterator[Any]:
        yield from self[:1]
        for seed, index in enumerate(self[1:], self.first_seed + 1):
            if seeds.holds_none:
                seed_host(seed)
            else:
                seeds.seed(index, seed)
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def holds_an_iterator(dataset: object) -> bool:
    """What is read from such a dataset may be gone for good."""
    attributes = getattr(dataset, "__dict__", {}).values()
    return any(isinstance(each, Iterator) and not isinstance(each, IOBase) for each in attributes)


def _part_with(dataset: Any, index: Any) -> Any:
    """The dataset that holds a sample, inside torch's `ConcatDataset` and `Subset`. No other part needs seeding."""
    while isinstance(index, Integral) and int(index) >= 0:
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[int(index)])
        elif type(dataset) is ConcatDataset:
            number = bisect_right(dataset.cumulative_sizes, int(index))
            dataset, index = dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0)
        else:
            break
    return dataset
