"""A map-style DataLoader, from any position on, without loading what comes before."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.checksums import Excerpt, changed_fields
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.callbacks.resume.feed import (
    Feed,
    Place,
    Setting,
    difference,
    iterates_as_torchs,
    length_of,
    tell_epoch,
)
from lightning_ballast.callbacks.resume.first_uses import FirstUses, Request
from lightning_ballast.callbacks.resume.order import CHUNK, Order
from lightning_ballast.callbacks.resume.samples import SeededBatches, plain
from lightning_ballast.callbacks.resume.seeking import SeekingCursor, Way
from lightning_ballast.callbacks.resume.undo import holds_a_channel, ignores_its_index, may_be_used_up
from lightning_ballast.core.generators import derive, seed_host
from lightning_ballast.core.loader_workers import end_workers

_KEPT_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)
_SEEDS_IN_A_BATCH = 100_003


class _Samples(NamedTuple):
    """A batch as a checkpoint knows it."""

    indices: Any
    seed: int
    checksums: tuple[int, ...]


class IndexedFeed(Feed):
    """A map-style DataLoader. Its cursor reads the order, so that a resume need not load what it skips.

    With micro-batch b and W data-parallel ranks, a round takes the next b W items, and rank r gets the r-th run of b
    among them. So a step's samples depend on the global batch alone. As with a `DistributedSampler`, the last round
    is filled up to a multiple of W from the start of the order. Where those fillers are to count for nothing, the
    real items are dealt out evenly, and only a rank that has none gets a filler.

    With `in_order=False`, a batch that overtakes another changes places with it. So the position still counts the
    batches that have come, and the overtaken ones are owed at later offsets.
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
        self._loop_shuffles = self.is_shared_by_the_loop and getattr(prepared.sampler, "shuffle", False)
        self.shuffle_as_in(had or {"loop_shuffles": self._loop_shuffles})
        self._share, self._shares = (setting.share, setting.shares) if order.is_shared_out else (0, 1)
        self.is_shared_out = order.is_shared_out
        self._sizes_as_made = self._sizes()
        self.origin = getattr(order.source, "sampler", order.source) if order.has_stock_batches else order.source
        self._first_items: list[Any] = []
        self._fillers_seed: int | None = None
        """It names the batch that only fills this rank up, also if that overtakes others."""
        self._last_samples: _Samples | None = None
        """The batch before the expected position, as it was saved."""
        self._changed_fields: set[int] = set()
        """What that batch now has instead, for as long as it is open whether those fields follow the step."""
        self._to_check: deque[_Samples | None] = deque()
        """What is to be loaded before the rest of the order. None stands for the next batch of that."""
        self._owed: dict[int, tuple[Any, int]] = {}
        self._has_lost_what_it_owed = False
        self._began_in_order = True
        """It is False for the rest of a pass that an earlier run has read out of order."""
        self._first_uses, self._last_worker = FirstUses(), 0
        """The latter has loaded the batch before the expected position."""
        self._handed_out, self._due = _HandedOut(), deque[Place]()
        self._iterator: Iterator[Any] | None = None
        self._make_reader()
        is_followed = order.size is None
        source = self._source(
            self._open,
            parts={"sampler": order.source} if is_followed else {},
            keeper=order.keeper if is_followed and not order.is_torchs else None,
            dataset=given.dataset,
            may_remember=is_followed and (not order.is_torchs or getattr(self.origin, "generator", None) is not None),
            may_skip=not order.is_torchs,
            is_live=holds_a_channel(self.origin) and order.keeper is None,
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

    @property
    def _processes(self) -> int:
        return max(self._prepared.num_workers, 1)

    def shuffle_as_in(self, described: dict[str, Any]) -> None:
        """On several ranks, Lightning shuffles even with `shuffle=False`. A run stays as it has begun, on any ranks."""
        self._loop_shuffles = described.get("loop_shuffles", False)
        if self.order.is_sequential:
            self.order.shuffles = self._loop_shuffles

    @override
    def __len__(self) -> int:
        return self._batches_from(0)

    @override
    def describe(self) -> dict[str, Any]:
        return self._sizes() | {
            "as_made": self._sizes_as_made,
            "kind": "shared out" if self.order.is_shared_out else "each rank's own",
            "items": self.order.length,
            "loop_shuffles": self._loop_shuffles,
            "in_order": self._began_in_order and (self._reader.in_order or not self._reader.num_workers),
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
        own, at, self._began_in_order = self.describe(), self.place.position, saved.get("in_order", True)
        if not self.order.is_shared_out and not self._is_split_alike(saved):
            offset = at.offset // saved["accumulation"] * self.setting.accumulation
            self._last_samples = None
            self._expect(replace(at, offset=offset, head=None, recent=None), None)
        elif saved["step_size"] != own["step_size"]:
            log.warning(
                f"The global batch has changed from {saved['step_size']} to {own['step_size']}. The epoch goes on with "
                "the samples that are left, but the result will differ from that of the unchanged run."
            )
        return True

    @override
    def why_no_check_can_tell(self, saved: dict[str, Any], *, is_own: bool) -> str:
        own = self.describe()
        has_same_batches = all(saved.get(key) == own[key] for key in ("shares", "batch_size"))
        if not saved.get("in_order", True) and (self._has_lost_what_it_owed or not (is_own and has_same_batches)):
            return (
                "its batches came out of order, and it is not known which of these were among them. Pass "
                "`in_order=True` to go on from a position in any set-up"
            )
        # torch's samplers give the same order at any batch size.
        keeps_its_order = self.order.is_torchs and all(saved[key] == own[key] for key in ("shares", "samples"))
        if not (self.order.is_shared_out or keeps_its_order or self._is_split_alike(saved)):
            return (
                "each rank picks its own samples, and the ranks or their batches have changed. Leave "
                "`use_distributed_sampler` on, or use a `DistributedSampler`, to go on from a position in any set-up"
            )
        return ""

    @override
    def real_samples(self, place: Place) -> int | None:
        if place.seed == self._fillers_seed:
            return 0
        return len(place.indices) if self.loader.batch_sampler is not None and type(place.indices) is list else None

    @override
    def batches_more(self, items: int) -> int:
        if self.order.length is None:
            return items // self.items_in_a_batch
        return self._batches_from(-items) - len(self)

    @override
    def batches_done(self) -> int:
        at = self.place.position
        if self.order.length is None:
            return at.offset // self.items_in_a_batch
        return (at.passes + 1) * len(self) - self._batches_from(at.offset)

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        passes, batches = (0, batches) if self.order.length is None else divmod(batches, len(self) or 1)
        self._last_samples, self._owed = None, {}
        self._expect_unchecked(epoch, passes, batches * self.items_in_a_batch)

    @override
    def export(self, place: Place) -> dict[str, Any]:
        last = self._last_samples
        if place.excerpt is not None and not self._changed_fields:
            last = _Samples(place.indices, place.seed, place.excerpt.checksums())
        return super().export(place) | {
            "last_samples": tuple(last) if last is not None and _are_plain(last.indices) else None,
            "owed": place.owed if all(_are_plain(indices) for _, (indices, _) in place.owed) else None,
            "first_uses": (self._first_uses.export(place.position), self._processes, self.items_in_a_batch),
        }

    @override
    def expect(self, saved: dict[str, Any]) -> None:
        last, owed = saved.get("last_samples"), saved.get("owed", ())
        self._last_samples = last and _Samples(*last)
        self._owed, self._has_lost_what_it_owed = dict(owed or ()), owed is None
        self.place = Place(self.place.position, owed=owed or ())
        super().expect(saved)
        uses, processes, items = saved.get("first_uses", ([], 1, 1))
        self._first_uses.load([] if may_be_used_up(self.loader.dataset) else uses, processes, self._processes)
        self._last_worker = self._worker_of(self.place.position)
        has_other_turns = (processes, items) != (self._processes, self.items_in_a_batch)
        if has_other_turns and self._last_samples and any(self._last_samples.seed == use[-1] for use in uses):
            self._last_samples = None  # No worker would load it as it was loaded then.

    @override
    def succeed(self, before: Feed) -> None:
        super().succeed(before)
        if not isinstance(before, IndexedFeed) or before._reader.num_workers or self._reader.num_workers:
            return
        if before.loader.dataset is self.loader.dataset:
            self._first_uses, self._seeded.used = before._first_uses, before._seeded.used

    @override
    def close(self) -> None:
        super().close()
        end_workers(self._iterator)  # They may be persistent.
        self._reader._iterator = self._iterator = None

    @override
    def resume(self, *, trusts_state: bool) -> Way | None:
        """Also loads the last batch again, to see that the indices still mean the same samples."""
        way = super().resume(trusts_state=trusts_state)
        dataset = self.loader.dataset
        saved = None if may_be_used_up(dataset) or ignores_its_index(dataset) else self._last_samples
        if way not in ("proven", "past its state") or saved is None or self._is_near_a_crash():
            return way
        # The workers are asked for batches ahead, so all loads that may be needed are ordered at once.
        self._to_check.extend([saved, saved, None, saved])
        loads = self._loads_of(saved, 1)
        if loads and loads[0].checksums() == saved.checksums and not self._reader.num_workers:
            self._to_check.clear()
            return way
        loads += self._loads_of(saved, 2)
        following = [place.excerpt for _, place in self._ready if place.excerpt is not None][:1]
        if not (changed := changed_fields(saved.checksums, loads, following)):
            return way
        if trusts_state:
            return "other samples"
        telling_ids = set(loads[0].checksums(of_ids_only=True)).difference(*(each.checksums() for each in following))
        if telling_ids <= changed:
            return None
        self._changed_fields = changed
        return "by the next step"

    def has_followed_the_step(self) -> bool:
        """Whether the fields that had changed at the resume have changed once more, now that a step has passed."""
        changed, self._changed_fields = self._changed_fields, set()
        if not changed or self._last_samples is None:
            return True
        self._to_check.append(self._last_samples)
        loads = self._loads_of(self._last_samples, 1)
        return bool(loads) and changed.isdisjoint(loads[0].checksums())

    def can_load(self, batches: int) -> bool:
        """Loads so many batches ahead. The first that fails is passed over."""
        try:
            self.look_ahead(batches)
        except Exception:  # Each dataset has errors of its own.
            if len(self._due) != 1:  # The sampler has failed, or it is not known which batch has.
                raise
            ready = list(self._ready)
            self._drop_batches()
            self._ready.extend(ready)
            self._leave_unloaded(self._due.pop())
            return False
        return True

    def pass_over(self) -> None:
        """Has the next fetch give None, and load nothing, unless its batch is on its way already."""
        if not (self._ready or self._due) and (place := self._next_place()):
            self._leave_unloaded(place)

    def _leave_unloaded(self, place: Place) -> None:
        self._owed.pop(place.position.offset, None)
        self._ready.append((None, place._replace(owed=tuple(self._owed.items()))))

    def _is_near_a_crash(self) -> bool:
        """There the workers load no batch before its step. A sample that kills one then shows in its own step."""
        return self.setting.steps_from_a_crash() <= 1 + self._reader.num_workers * (self._reader.prefetch_factor or 0)

    def _loads_of(self, saved: _Samples, number: int) -> list[Excerpt]:
        """Waits for so many of the loads that `_to_check` has ordered. Other batches stay to be taken."""
        self._batches, loads = self._batches or self._read(), list[Any]()
        while len(loads) < number and (arrived := next(self._batches, None)):
            if arrived[1].seed == saved.seed:
                loads.append(arrived[1].excerpt)
            else:
                self._ready.append(arrived)
        return loads

    @override
    def _drop_batches(self) -> None:
        super()._drop_batches()
        if not self._reader.persistent_workers:
            end_workers(self._iterator)

    @override
    def _forget_the_pass(self) -> None:
        super()._forget_the_pass()
        self._last_samples, self._changed_fields, self._owed, self._began_in_order = None, set(), {}, True
        self._to_check.clear()
        self._due.clear()

    @override
    def _samples_in(self, batch: Any, place: Place) -> Iterator[Any]:
        return iter(place.indices if type(place.indices) is list else [place.indices])

    @override
    def _read(self) -> Iterator[tuple[Any, Place]]:
        if self._settings != self._settings_now():
            self._make_reader()
        self._seeded.begin_pass()
        self._seeded.seeds_held_generators = not self.setting.is_left_out
        reader, checked = self._reader, self._to_check[0] if self._to_check else None
        replay = self._first_uses.replay(
            self.cursor.position,
            self._processes,
            outlive_a_pass=reader.persistent_workers or not reader.num_workers,
            but=checked.seed if checked else None,
        )
        due = self._due = deque[Place]()
        self._handed_out.rest = chain(replay, self._in_turns(self._hand_out(due)))
        self._reader.generator.manual_seed(self._seed(self.cursor.position, "workers", self.setting.share))
        self._iterator = iter(self._reader)
        for seed, batch, first_used_in in self._iterator:
            if seed is None:
                if not due:  # A resume may have many batches to load again.
                    self.setting.show_progress()
                continue
            place = self._place_of(seed, due)
            if first_used_in is not None and place.indices is not None:
                self._first_uses.note(place.position, first_used_in, plain(place.indices), seed)
            yield batch, place._replace(excerpt=Excerpt(batch), owed=tuple(self._owed.items()))

    def _in_turns(self, requests: Iterator[tuple[int | None, Request]]) -> Iterator[Request]:
        """torch asks its workers in turn, so empty requests lead to the one that a request is meant for, if any."""
        turn = 0
        for worker, request in requests:
            passed_over = 0 if worker is None else (worker - turn) % self._processes
            turn += passed_over + 1
            yield from [*[Request()] * passed_over, request]

    def _worker_of(self, position: Position) -> int:
        """The one that loads the batch before a position in a run that never stops."""
        return (_divided(position.offset, self.items_in_a_batch, down=False) - 1) % self._processes

    def _hand_out(self, due: deque[Place]) -> Iterator[tuple[int | None, Request]]:
        """The workers are some batches ahead, and `due` keeps those batches' places until they arrive."""
        while True:
            if self._to_check and (saved := self._to_check.popleft()):
                # In another worker, it could be a first use.
                yield self._last_worker if self._first_uses else None, Request(saved.indices, saved.seed)
            elif due and self._is_near_a_crash():
                yield None, Request()
            elif place := self._next_place():
                due.append(place)
                yield self._worker_of(place.position), Request(place.indices, place.seed)
            elif not self._to_check:
                return

    def _place_of(self, seed: int, due: deque[Place]) -> Place:
        """That of the batch that has arrived, which its seed names."""
        number = next((number for number, place in enumerate(due) if place.seed == seed), None)
        if number is None:  # It was loaded only for a check.
            return Place(self.cursor.position, seed=seed)
        first, own = due[0], due[number]
        due[number] = own._replace(indices=first.indices, seed=first.seed)
        self._owed[own.position.offset] = first.indices, first.seed
        self._owed.pop(due.popleft().position.offset, None)
        return own._replace(position=first.position)

    def _next_place(self) -> Place | None:
        order, shares, before = self.order, self._shares, self.cursor.position
        items = self.cursor.take(self.items_in_a_batch)
        real = len(items)
        if order.drops_uneven_rest:
            del items[len(items) - len(items) % shares :]
        elif len(items) % shares:
            items += islice(cycle(self._first_items or items), -len(items) % shares)
        if not (size := len(items) // shares) or (size < self._batch_size and order.drops_short_batch):
            return None
        start = self._share * size
        if omits_fillers := self.setting.omits_fillers and real < len(items):
            size, longer = divmod(real, shares)
            start, size = self._share * size + min(self._share, longer), size + (self._share < longer)
            start, size = (start, size) if size else (self._share, 1)
        seed = self._seed(before, "samples", 0 if order.is_shared_out else self.setting.share)
        seed += (before.offset + start) * (_SEEDS_IN_A_BATCH if order.has_batches else 1)
        if omits_fillers and start >= real:
            self._fillers_seed = seed
        is_whole = order.has_batches or self.loader.batch_sampler is None
        own = items[start] if is_whole else items[start : start + size], seed
        return Place(self.cursor.position, *self._owed.get(self.cursor.position.offset, own))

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

    def _settings_now(self) -> dict[str, Any]:
        return {name: getattr(self._prepared, name) for name in _KEPT_SETTINGS if hasattr(self._prepared, name)}

    def _make_reader(self) -> None:
        self._settings = self._settings_now()
        self._seeded = SeededBatches(self.loader, self._prepared)
        options = dict(self._settings)
        options.update(collate_fn=_as_it_is, worker_init_fn=self._seeded.start_worker)
        self._reader = DataLoader(self._seeded, None, sampler=self._handed_out, generator=torch.Generator(), **options)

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
    return iterates_as_torchs(loader) and not isinstance(loader.dataset, IterableDataset)


def _seeded_as_in_format_2(items: Iterator[Any], seed: int) -> Iterator[Any]:
    for number in count():
        seed_host(derive(seed, number))
        if not (chunk := list(islice(items, CHUNK))):
            return
        yield from chunk


def _divided(whole: int, part: int, *, down: bool) -> int:
    return whole // part if down else -(-whole // part)


def _are_plain(indices: Any) -> bool:
    """Whether a checkpoint can hold them."""
    return all(type(index) in (int, str) for index in (indices if type(indices) is list else [indices]))


def _as_it_is(batch: Any) -> Any:
    return batch
