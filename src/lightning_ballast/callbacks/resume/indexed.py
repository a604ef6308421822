"""A map-style DataLoader, from any position on, without loading what comes before.

With micro-batch b, W data-parallel ranks and accumulation A, a step takes the next G = b W A items of the order. Rank
r's micro-batch a is the (a W + r)-th run of b among them. So a step's samples depend on G alone.
"""

import zlib
from collections.abc import Iterator
from itertools import chain, cycle, islice, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.feed import Feed, Setting, length_of, set_epoch
from lightning_ballast.callbacks.resume.orders import Order
from lightning_ballast.callbacks.resume.randomness import SampleSeeds
from lightning_ballast.core.generators import derive
from lightning_ballast.errors import ConfigurationError

_KEPT_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_CHECKED_ITEMS = 64
_SEEDS_IN_A_BATCH = 100_003


def is_indexed(loader: Any) -> bool:
    """A subclass that iterates in its own way may do anything, and so counts as a stream."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    iterating = (cls for cls in type(loader).__mro__ if vars(cls).keys() & {"__iter__", "_get_iterator"})
    definer = next(iterating)
    return definer is DataLoader or definer.__name__ == "StatefulDataLoader"


class IndexedFeed(Feed):
    """Its `offset` counts the items of the order that all ranks together have taken."""

    def __init__(
        self, loader: DataLoader[Any], shown: DataLoader[Any], number: int, setting: Setting, *, may_share_out: bool
    ) -> None:
        """`shown` is `trainer.train_dataloader`, whose settings the user may change between epochs."""
        super().__init__(loader, number, setting)
        self._shown = shown
        self.order = order = Order(loader, may_share_out=may_share_out)
        self._share, self._shares = (setting.share, setting.shares) if order.is_shared_out else (0, 1)
        self._accumulation = setting.accumulation
        self._slots = self._shares * self._accumulation if order.is_shared_out else 1
        self._step_size = self._slots * order.batch_size
        self._splits_the_tail = False
        """After a change of the global batch, the last step takes what is left, in smaller micro-batches."""
        self._drawn: list[list[int]] = []
        """The epoch and the pass of each order that a sampler with a memory has given."""
        self._to_draw_again: list[list[int]] = []
        self._checksum: int | None = None
        self._indices = _Indices()
        self._reader = self._new_reader()
        if order.drops_last and 0 < (order.length or 0) < self._step_size:
            raise ConfigurationError(
                f"Training loader {number} has {order.length} items, which is less than the global batch of "
                f"{self._step_size}, so `drop_last=True` would drop them all. Remove it, or accumulate less."
            )

    @override
    def __len__(self) -> int:
        return self._batches_from(0)

    @override
    def describe(self) -> dict[str, Any]:
        return {
            "kind": "shared out" if self.order.is_shared_out else "each rank's own",
            "samples": length_of(self.loader.dataset),
            "items": self.order.length,
            "step_size": self._step_size,
            "shares": self.setting.shares,
            "accumulation": self._accumulation,
        }

    @override
    def objection(self, saved: dict[str, Any]) -> str:
        own = self.describe()
        if saved["kind"] != own["kind"]:
            return f"its data was {saved['kind']}, and is now {own['kind']}"
        is_split_alike = (saved["shares"], saved["accumulation"]) == (own["shares"], own["accumulation"])
        if saved["samples"] != own["samples"] and (self.order.is_shared_out or is_split_alike):
            return f"its dataset had {saved['samples']} samples, and now has {own['samples']}"
        if self.order.is_shared_out and saved["items"] != own["items"]:
            return f"its sampler had the length {saved['items']}, and now has {own['items']}"
        if (
            not self.order.is_shared_out
            and (saved["items"] or 0) * own["accumulation"] != (own["items"] or 0) * saved["accumulation"]
        ):
            return "each rank picks its own samples, and an epoch now has another number of steps"
        return ""

    @override
    def translate(self, saved: dict[str, Any]) -> None:
        if not self.order.is_shared_out:
            self.offset, self._checksum = self.offset // saved["accumulation"] * self._accumulation, None
            log.warning(
                "Each rank picks its own samples, so after this change of ranks or accumulation the run goes on at the "
                "same step, but perhaps with other samples. To be exact, leave `use_distributed_sampler` on."
            )
        elif saved["step_size"] != self._step_size:
            self._splits_the_tail = True
            log.warning(
                f"The global batch has changed from {saved['step_size']} to {self._step_size}. The epoch goes on with "
                "the samples that are left, but the result will differ from that of the unchanged run."
            )

    @override
    def batches_done(self) -> int:
        if self.order.length is None:
            return self.offset // self._step_size * (self._slots // self._shares)
        return (self.passes + 1) * len(self) - self._batches_from(self.offset)

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        self._begin_pass(epoch, 0)
        if self.order.length is not None:
            self.passes, batches = divmod(batches, len(self) or 1)
        self.offset = batches * self._shares * self.order.batch_size

    @override
    def position(self, *, before_last_fetch: bool = False) -> dict[str, Any]:
        own = {"splits_the_tail": self._splits_the_tail, "checksum": self._checksum, "drawn": self._drawn}
        return super().position(before_last_fetch=before_last_fetch) | ({} if before_last_fetch else own)

    @override
    def restore(self, position: dict[str, Any]) -> None:
        super().restore(position)
        self._splits_the_tail, self._checksum = position["splits_the_tail"], position["checksum"]
        self._drawn = self._to_draw_again = position["drawn"]

    @override
    def close(self) -> None:
        super().close()
        self._reader._iterator = None  # It holds the persistent workers.

    @override
    def _begin_pass(self, epoch: int, passes: int) -> None:
        super()._begin_pass(epoch, passes)
        self._splits_the_tail, self._checksum = False, None

    @override
    def _read(self) -> Iterator[Any]:
        if any(value != getattr(self._shown, name) for name, value in self._settings.items()):
            self._reader = self._new_reader()
        # The workers are some batches ahead, and `tee` keeps those batches' indices until they arrive.
        handed_out, indices = tee(self._micro_batches(self._draw(), self.offset))
        is_batched, seeds = self.loader.batch_sampler is not None, self._seeds
        self._indices.rest = (seeds.hand_out(each if is_batched else each[0], seed) for each, seed in handed_out)
        self._reader.generator.manual_seed(self._seed_for("workers", self.setting.share))
        seeds.begin_pass()
        batches = iter(self._reader)
        while True:
            with seeds.loading():
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            self.offset += self._shares * self.order.batch_size
            self._indices_given.append(next(indices)[0])
            yield batch

    def _new_reader(self) -> DataLoader[Any]:
        self._settings: dict[str, Any] = {name: getattr(self._shown, name) for name in _KEPT_SETTINGS}
        self._seeds = SampleSeeds(self._shown)
        settings = self._settings.copy()
        settings.update(generator=torch.Generator(), worker_init_fn=self._seeds.start_worker)
        if self.loader.batch_sampler is None:
            return DataLoader(self.loader.dataset, None, sampler=self._indices, **settings)
        return DataLoader(self.loader.dataset, batch_sampler=self._indices, **settings)

    def _batches_from(self, offset: int) -> int:
        if (length := self.order.length) is None:
            raise TypeError("The sampler has no length.")
        steps, rest = divmod(max(length - offset, 0), self._step_size)
        return (steps + (rest > 0 and not self.order.drops_last)) * self._slots // self._shares

    def _draw(self) -> Iterator[Any]:
        now, earlier, self._to_draw_again = [self.epoch, self.passes], self._to_draw_again, []
        for epoch, passes in (each for each in earlier if each < now):
            self._draw_at(epoch, passes)
        if self.order.may_remember and now not in self._drawn[-1:]:
            self._drawn = [*self._drawn, now]
        return self._draw_at(*now)

    def _draw_at(self, epoch: int, passes: int) -> Iterator[Any]:
        set_epoch(self.loader, epoch)
        seed_class = 0 if self.order.is_shared_out else self.setting.seed_class
        return self.order.draw(derive(self.setting.seed, self._number, epoch, passes, "order", seed_class))

    def _micro_batches(self, order: Iterator[Any], offset: int) -> Iterator[tuple[list[Any], int]]:
        head = list(islice(order, max(self._step_size, _CHECKED_ITEMS)))
        self._check_order(head[:_CHECKED_ITEMS])
        items, size = islice(chain(head, order), offset, None), self._step_size
        first_seed = self._seed_for("samples", 0 if self.order.is_shared_out else self.setting.share)
        while step := list(islice(items, size)):
            if len(step) < size and self.order.drops_last:
                return
            # As DistributedSampler does, a short last step is filled up from the start of the order.
            step += islice(cycle(head), max((self._slots if self._splits_the_tail else size) - len(step), 0))
            for slot in range(self._share, self._slots, self._shares):
                start, stop = (len(step) * edge // self._slots for edge in (slot, slot + 1))
                indices = list(step[start]) if self.order.has_batches else step[start:stop]
                yield indices, first_seed + (offset + start) * (_SEEDS_IN_A_BATCH if self.order.has_batches else 1)
            offset += size

    def _check_order(self, head: list[Any]) -> None:
        expected, self._checksum = self._checksum, zlib.crc32(repr(head).encode())
        if expected not in (None, self._checksum):
            log.warning(
                f"{type(self.order.source).__name__} does not give the order that it gave before the resume, so "
                "samples of this epoch will be repeated and lost. Let it draw from torch's, numpy's or Python's global "
                "generator, or from one with a fixed seed."
            )


class _Indices:
    """The sampler of a loader that lives for many passes, as persistent workers need."""

    rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.rest
