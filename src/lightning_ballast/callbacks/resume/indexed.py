"""A map-style DataLoader, from any position on, without loading what comes before."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, cycle, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.checksums import checksums_of_fields
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.callbacks.resume.feed import Feed, Place, Setting, difference, has_state, length_of, tell_epoch
from lightning_ballast.callbacks.resume.randomness import SampleSeeds
from lightning_ballast.callbacks.resume.seeking import SeekingCursor, Way
from lightning_ballast.core.generators import derive, seed_host

_KEPT_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_SEEDS_IN_A_BATCH = 100_003
_CHUNK = 4096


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
            return chain.from_iterable(order[at : at + _CHUNK].tolist() for at in range(0, size, _CHUNK))
        seed_host(seed)
        if not self.has_batches:
            return self.source
        # A batch sampler may fill the same list again, and an iterator can be read only once.
        return (list(batch) if isinstance(batch, Iterator) else copy.copy(batch) for batch in self.source)


class IndexedFeed(Feed):
    """A map-style DataLoader. Its cursor reads the order, so that a resume need not load what it skips.

    With micro-batch b and W data-parallel ranks, a round takes the next b W items, and rank r gets the r-th run of b
    among them. So a step's samples depend on the global batch alone. As with a `DistributedSampler`, the last round
    is filled up to a multiple of W from the start of the order.
    """

    def __init__(self, given: DataLoader[Any], prepared: DataLoader[Any], number: int, setting: Setting) -> None:
        """`prepared` is what the loop would read. The user may change its settings between epochs."""
        order = Order(given, setting, may_share_out=setting.may_share_out)
        self.has_two_orders = prepared is not given and order.is_rebuilt and not order.has_own_share
        # A run keeps the order that it has begun with, as on one device.
        had = setting.saved[number] if number < len(setting.saved) else {}
        if self.has_two_orders and (had.get("kind"), had.get("items")) != ("shared out", order.length):
            order = Order(prepared, setting, may_share_out=False)
        super().__init__(order.loader, number, setting)
        self.order, self._prepared = order, prepared
        self.is_shared_by_the_loop = prepared is not given
        self._share, self._shares = (setting.share, setting.shares) if order.is_shared_out else (0, 1)
        self.is_shared_out = order.is_shared_out
        self._sizes_as_made = self._sizes()
        self.origin = getattr(order.source, "sampler", order.source) if order.has_stock_batches else order.source
        self._first_items: list[Any] = []
        self._to_check: deque[Place] = deque()
        self._handed_out = _HandedOut()
        self._settings = {name: getattr(prepared, name) for name in _KEPT_SETTINGS}
        self._make_reader()
        is_followed = order.size is None
        source = self._source(
            self._open,
            parts={"sampler": order.source} if is_followed else {},
            keeper=order.keeper if is_followed and not order.is_torchs else None,
            dataset=given.dataset,
            may_remember=is_followed and (not order.is_torchs or getattr(self.origin, "generator", None) is not None),
            may_skip=not order.is_torchs,
        )
        self.cursor = SeekingCursor(source)

    @property
    @override
    def items_in_a_batch(self) -> int:
        return self._shares * self._batch_size

    @property
    def _batch_size(self) -> int:
        """The items in one rank's batch. A hook may change it."""
        return 1 if self.order.has_batches else getattr(self._prepared.batch_sampler, "batch_size", 1)

    @override
    def warn_of_limits(self) -> None:
        if self.is_shared_by_the_loop and self._shares > 1 and _is_stock(self.order.source, "SequentialSampler"):
            log.warning(
                "The training loader has `shuffle=False`, and ExactResume keeps that order on any number of ranks. "
                "Lightning by itself would shuffle it here. Pass `shuffle=True` if you rely on that."
            )
        if not getattr(self._prepared, "in_order", True) and self._prepared.num_workers:
            log.warning(
                "The training loader has `in_order=False`, but ExactResume takes its batches in order, since no run "
                "could be repeated otherwise. A larger `prefetch_factor` also makes up for a slow batch."
            )

    @override
    def __len__(self) -> int:
        return self._batches_from(0)

    @override
    def describe(self) -> dict[str, Any]:
        return self._sizes() | {
            "as_made": self._sizes_as_made,
            "kind": "shared out" if self.order.is_shared_out else "each rank's own",
            "items": self.order.length,
            "shares": self.setting.shares,
            "accumulation": self.setting.accumulation,
        }

    @override
    def change_since(self, saved: dict[str, Any]) -> str:
        own = self.describe()
        if saved["kind"] != own["kind"]:
            return f"its data was {saved['kind']}, and is now {own['kind']}"
        if not self.order.is_shared_out and not self._is_split_alike(saved):
            has_equal_steps = (saved["items"] or 0) * own["accumulation"] == (own["items"] or 0) * saved["accumulation"]
            return "" if has_equal_steps else "each rank picks its own samples, and an epoch has other steps now"
        if saved["samples"] != own["samples"]:
            return f"its dataset had {saved['samples']} samples, and now has {own['samples']}"
        return difference(saved, own, items="sampler's length") if self.order.is_torchs else ""

    @override
    def translate(self, saved: dict[str, Any]) -> bool:
        if self.change_since(saved):
            return False
        own, at = self.describe(), self.place.position
        if not self.order.is_shared_out and not self._is_split_alike(saved):
            self._expect_unchecked(at.epoch, at.passes, at.offset // saved["accumulation"] * self.setting.accumulation)
            log.warning(
                "Each rank picks its own samples, so after this change of ranks or accumulation the run goes on at the "
                "same step, but perhaps with other samples. To be exact, leave `use_distributed_sampler` on."
            )
        elif saved["step_size"] != own["step_size"]:
            log.warning(
                f"The global batch has changed from {saved['step_size']} to {own['step_size']}. The epoch goes on with "
                "the samples that are left, but the result will differ from that of the unchanged run."
            )
        return True

    @override
    def batches_done(self) -> int:
        at = self.place.position
        if self.order.length is None:
            return at.offset // self.items_in_a_batch
        return (at.passes + 1) * len(self) - self._batches_from(at.offset)

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        passes, batches = (0, batches) if self.order.length is None else divmod(batches, len(self) or 1)
        self._expect_unchecked(epoch, passes, batches * self.items_in_a_batch)

    @override
    def export(self, place: Place) -> dict[str, Any]:
        is_plain = place.indices is not None and all(type(index) in (int, str) for index in _listed(place.indices))
        return super().export(place) | {"last_samples": place[1:] if is_plain else None}

    @override
    def expect(self, saved: dict[str, Any]) -> None:
        self.place = Place(self.place.position, *(saved.get("last_samples") or ()))
        super().expect(saved)

    @override
    def close(self) -> None:
        super().close()
        self._reader._iterator = None  # It holds the persistent workers.

    @override
    def resume(self, *, trusts_state: bool) -> Way | None:
        way = super().resume(trusts_state=trusts_state)
        if way in ("proven", "past its state") and self.place.indices is not None and self._has_other_samples():
            return "other samples" if trusts_state else None
        return way

    def _has_other_samples(self) -> bool:
        """Loads the last batch again. If it differs, it is loaded once more before the next one, and once after it.

        A field tells nothing if it differs between those loads, as unseeded noise and a worker's number do, or if the
        next batch has the same, as with the time in seconds.
        """
        saved, coming = self.place, list(filter(None, [self._next_place()]))
        self._to_check.extend([saved, saved, *coming, saved])
        self._batches = self._read()
        first = next(self._batches)[1].checksums
        if first == saved.checksums and not self._prepared.num_workers:
            self._to_check = deque(coming)
            return False
        (_, second), *following, (_, last) = islice(self._batches, len(coming) + 2)
        self._ready.extend(following)
        steady = set(first).intersection(second.checksums, last.checksums)
        return bool(steady.difference(saved.checksums, *(place.checksums for _, place in following)))

    @override
    def _drop_batches(self) -> None:
        super()._drop_batches()
        self._to_check.clear()

    @override
    def _read(self) -> Iterator[tuple[Any, Place]]:
        if self._settings != (settings := {name: getattr(self._prepared, name) for name in _KEPT_SETTINGS}):
            self._settings = settings
            self._make_reader()
        seeds, places = self._seeds, deque[Place]()
        seeds.begin_pass()

        def hand_out() -> Iterator[Any]:
            """The workers are some batches ahead, and `places` keeps those batches' until they arrive."""
            while place := self._to_check.popleft() if self._to_check else self._next_place():
                places.append(place)
                yield seeds.hand_out(place.indices, place.seed)

        self._handed_out.rest = hand_out()
        self._reader.generator.manual_seed(self._seed(self.cursor.position, "workers", self.setting.share))
        batches = None
        while True:
            with seeds.loading():
                batches = iter(self._reader) if batches is None else batches
                batch = next(batches, self)
            if batch is self:
                return
            yield batch, places.popleft()._replace(checksums=checksums_of_fields(batch))

    def _next_place(self) -> Place | None:
        order, shares, before = self.order, self._shares, self.cursor.position
        items = self.cursor.take(self.items_in_a_batch)
        if order.drops_uneven_rest:
            del items[len(items) - len(items) % shares :]
        elif len(items) % shares:
            items += islice(cycle(self._first_items or items), -len(items) % shares)
        if not (size := len(items) // shares) or (size < self._batch_size and order.drops_short_batch):
            return None
        start = self._share * size
        seed = self._seed(before, "samples", 0 if order.is_shared_out else self.setting.share)
        seed += (before.offset + start) * (_SEEDS_IN_A_BATCH if order.has_batches else 1)
        is_whole = order.has_batches or self.loader.batch_sampler is None
        return Place(self.cursor.position, items[start] if is_whole else items[start : start + size], seed)

    def _open(self, position: Position) -> Iterator[Any]:
        order = self.order
        seed = self._seed(position, "order", 0 if order.is_shared_out else self.setting.seed_class)
        if position.format_2 is not None:
            tell_epoch(self.batch_sampler, position.epoch)
        items: Iterator[Any] = (item for item in order.draw(seed))
        if position.format_2 is not None and order.length is None:
            items = _seeded_as_in_format_2(items, seed)
        self._first_items = []
        return items if position.offset else chain(self._noting_the_first(items), items)

    def _noting_the_first(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in islice(items, self._shares):
            self._first_items.append(item)
            yield item

    def _make_reader(self) -> None:
        has_batches = self.loader.batch_sampler is not None
        order = (
            {"batch_sampler": self._handed_out} if has_batches else {"sampler": self._handed_out, "batch_size": None}
        )
        options: dict[str, Any] = self._settings | order | {"generator": torch.Generator()}
        self._reader = DataLoader(self.loader.dataset, **options)
        self._seeds = SampleSeeds(self._reader)
        self._reader.worker_init_fn = self._seeds.start_worker

    def _sizes(self) -> dict[str, Any]:
        """What hooks may change during a run. A sampler of the user's may have no length before it has an epoch."""
        order = self.order
        return {
            "samples": length_of(self.loader.dataset),
            "batch_size": getattr(self._prepared.batch_sampler, "batch_size", None),
            "step_size": self.items_in_a_batch * self.setting.accumulation if order.is_shared_out else 1,
        } | ({"items": order.length} if order.is_torchs else {})

    def _batches_from(self, offset: int) -> int:
        if (length := self.order.length) is None:
            raise TypeError("The sampler has no length.")
        own = _divided(max(length - offset, 0), self._shares, down=self.order.drops_uneven_rest)
        return _divided(own, self._batch_size, down=self.order.drops_short_batch)

    def _is_split_alike(self, saved: dict[str, Any]) -> bool:
        own = self.describe()
        if (saved["shares"], saved.get("batch_size", own["batch_size"])) != (own["shares"], own["batch_size"]):
            return False
        return saved["accumulation"] == own["accumulation"] or saved["items"] == own["items"]


class _HandedOut:
    """The sampler of a loader that lives for many passes, as persistent workers need."""

    rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.rest


def is_indexed(loader: Any) -> bool:
    """A subclass that iterates in its own way may do anything, and so counts as a stream."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    own_ways = {"__iter__", "__len__", "_get_iterator", "_index_sampler"}
    definer = next(cls for cls in type(loader).__mro__ if vars(cls).keys() & own_ways)
    return definer is DataLoader or definer.__name__ == "StatefulDataLoader"


def _seeded_as_in_format_2(items: Iterator[Any], seed: int) -> Iterator[Any]:
    for number in count():
        seed_host(derive(seed, number))
        if not (chunk := list(islice(items, _CHUNK))):
            return
        yield from chunk


def _divided(whole: int, part: int, *, down: bool) -> int:
    return whole // part if down else -(-whole // part)


def _listed(indices: Any) -> list[Any]:
    return indices if type(indices) is list else [indices]


def _is_stock(sampler: object, *kinds: str) -> bool:
    """Whether it is of exactly such a class of torch's or torchdata's."""
    return type(sampler).__name__ in kinds and type(sampler).__module__.startswith(("torch.", "torchdata."))
