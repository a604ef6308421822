"""Any loader that cannot be read by index."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.checksums import samples_in
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.callbacks.resume.feed import Feed, Place, Setting, difference, has_state, length_of, tell_epoch
from lightning_ballast.callbacks.resume.seeking import SeekingCursor
from lightning_ballast.callbacks.resume.stream_workers import PersistentWorkers, WithRandomState
from lightning_ballast.callbacks.resume.undo import holds_a_channel, holds_an_iterator, is_one_shot, iterators_inside
from lightning_ballast.classes import is_a
from lightning_ballast.core.generators import seed_host
from lightning_ballast.core.loader_workers import end_workers, order_no_more

_LAYOUT_KEYS = {"world_size", "num_canonical_nodes"}
"""A state that records one of them, as litdata's and MosaicML's do, answers for a change of ranks or workers itself."""


class StreamFeed(Feed):
    """Its cursor's items are this rank's batches."""

    def __init__(self, loader: Any, number: int, setting: Setting) -> None:
        super().__init__(loader, number, setting)
        self._dataset = self.origin = getattr(loader, "dataset", loader)
        self._reader = loader
        if hasattr(loader, "worker_init_fn"):
            self.worker_init_fn = loader.worker_init_fn
            """A loop may set it, as Lightning does to seed each rank's workers differently."""
        has_workers, is_list = getattr(loader, "num_workers", 0) > 0, isinstance(loader, Sequence)
        if has_workers and is_a(loader, "StatefulDataLoader") and has_state(self._dataset):
            self._reader = copy.copy(loader)
            vars(self._reader)["dataset"] = WithRandomState(self._dataset)
        # With workers, the dataset's state is in their processes.
        owners = [self._reader] if has_workers or not isinstance(loader, DataLoader) else [loader, self._dataset]
        is_persistent = getattr(loader, "persistent_workers", False)
        self._workers = PersistentWorkers() if is_persistent and isinstance(loader, DataLoader) else None
        # A loader's state for a dataset that has none is a count, and loading it would read that many batches.
        is_live = holds_a_channel(self._dataset) and not has_state(self._dataset)
        is_iterator = isinstance(loader, Iterator) or (not has_workers and holds_an_iterator(self._dataset))
        may_wrap_one = not (is_iterator or has_workers or is_live)
        wrapped_iterators = partial(iterators_inside, self._dataset if may_wrap_one else None)
        source = self._source(
            self._open,
            parts={} if is_list else {"loader": self._reader},
            keeper=None if is_live else next(filter(has_state, owners), None),
            forget_state=self._forget_state,
            is_a_mere_count=self._is_a_mere_count,
            order_no_more=partial(order_no_more, self._reader) if self._workers else lambda: False,
            may_remember=not is_list and (is_persistent or not has_workers),
            remembers_in_workers=is_persistent,
            may_skip=not is_list,
            is_live=is_live,
            is_iterator=(is_iterator and not is_live) or bool(wrapped_iterators()),
            wrapped_iterators=wrapped_iterators,
            is_one_shot=is_one_shot(loader),
        )
        self.cursor = SeekingCursor(source)

    @override
    def __len__(self) -> int:
        return len(self.loader)

    @override
    def describe(self) -> dict[str, Any]:
        return {
            "kind": "a list" if isinstance(self.loader, Sequence) else "a stream",
            "batches": length_of(self.loader),
            "batch_size": getattr(self.loader, "batch_size", None),
            "workers": getattr(self.loader, "num_workers", 0),
            "shares": self.setting.shares,
            "accumulation": self.setting.accumulation,
        }

    @override
    def change_since(self, saved: dict[str, Any]) -> str:
        own = self.describe()
        if saved["kind"] != own["kind"]:
            return f"its data was {saved['kind']}, and is now {own['kind']}"
        if own["kind"] == "a list":
            return difference(saved, own, batches="length")
        if saved["shares"] != own["shares"]:
            return f"it is a stream that {saved['shares']} ranks have read, and there are now {own['shares']}"
        return difference(saved, own, batch_size="batch size", workers="number of workers")

    @override
    def translate(self, saved: dict[str, Any]) -> bool:
        own, at = self.describe(), self.place.position
        if saved["kind"] != own["kind"] or (own["kind"] == "a list" and self.change_since(saved)):
            return False
        if saved["accumulation"] != own["accumulation"]:
            log.warning("The accumulation has changed, so the data goes on where it was, with another global batch.")
        if own["kind"] == "a list" and saved["shares"] != own["shares"]:
            self._expect_unchecked(at.epoch, at.passes, at.offset)
        elif (saved["shares"], saved["batch_size"]) != (own["shares"], own["batch_size"]):
            self._scale = saved["shares"] * (saved["batch_size"] or 1) / (own["shares"] * (own["batch_size"] or 1))
            self._allow_for_rounding(at.offset * self._scale)
            return self.answers_for_its_layout()
        elif saved["workers"] != own["workers"]:
            self.cursor.source.may_skip = False
            self._scale = 1 if self.answers_for_its_layout() else None
            self._allow_for_rounding(at.offset)
            return at.head is not None or self._scale is not None
        return True

    @override
    def answers_for_its_layout(self) -> bool:
        snapshot = self.cursor.snapshot() or self.place.position.recent or {}
        paths = [path for path, _ in tree_flatten_with_path(snapshot.get("state"))[0]]
        return any(getattr(step, "key", None) in _LAYOUT_KEYS for path in paths for step in path)

    @override
    def batches_done(self) -> int:
        at = self.place.position
        return at.passes * (length_of(self.loader) or 0) + int(at.offset * (self._scale or 1))

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        if isinstance(self.loader, Sequence):
            self._expect_unchecked(epoch, *divmod(batches, len(self.loader) or 1))
        else:
            self._expect(Position(epoch), None)

    def adopt_state(self, states: list[Any]) -> None:
        """Takes its own from the states that the loop has saved for the loaders that have one."""
        if states and has_state(self.loader):
            self.loader.load_state_dict(states.pop(0))
            self.cursor.is_resumed = True
            self._reader = self.cursor.source.keeper = self.cursor.source.parts["loader"] = self.loader

    @override
    def close(self) -> None:
        super().close()
        if isinstance(self._reader, DataLoader):
            end_workers(self._reader._iterator)
            self._reader._iterator = None

    @override
    def _read(self) -> Iterator[tuple[Any, Place]]:
        while batch := self.cursor.take(1):
            yield batch.pop(), Place(self.cursor.position)

    @override
    def _samples_in(self, batch: Any, place: Place) -> Iterator[Any]:
        yield from samples_in(batch) if getattr(self.loader, "batch_size", None) else [batch]

    def _allow_for_rounding(self, batches_done: float) -> None:
        """The samples so far may fill no whole number of batches, and each worker may drop a short batch."""
        drops = any(getattr(each, "drop_last", False) for each in (self.loader, self._dataset))
        self.slack += (batches_done % 1 > 0) + drops * max(getattr(self.loader, "num_workers", 0), 1)

    def _open(self, position: Position) -> Iterable[Any]:
        seed_host(seed := self._seed(position, "stream", self.setting.seed_class))
        if position.format_2 is not None:
            return self._open_as_in_format_2(position, seed)
        if getattr(self._reader, "worker_init_fn", False) is None:
            self._reader.worker_init_fn = self.worker_init_fn
        if self._workers is None:
            return self._reader
        self._workers.set_pass(self._seed(position, "workers") if position.epoch or position.passes else None)
        return self._workers.read(self._reader, self._seed(Position(), "stream", self.setting.seed_class))

    def _open_as_in_format_2(self, position: Position, seed: int) -> Iterator[Any]:
        """It seeded the loader's generator for each pass, and the global ones for each batch."""
        if isinstance(self._reader, DataLoader) and self._reader.generator is not None:
            self._reader.generator.manual_seed(seed)
        tell_epoch(self.batch_sampler, position.epoch)
        batches, setting = (batch for batch in self._reader), self.setting
        for offset in count(position.offset):
            seed_host(self._seed(position, "batch", offset, setting.share if offset else setting.seed_class))
            if not (batch := list(islice(batches, 1))):
                return
            yield batch.pop()

    def _is_a_mere_count(self, state: Any) -> bool:
        """torchdata's is, if neither the stream nor its iterator has given it one."""
        if has_state(self._dataset) or not is_a(self.loader, "StatefulDataLoader"):
            return False
        leaves = tree_flatten_with_path(state)[0]
        own = [leaf for path, leaf in leaves if "dataset_iter_state" in [getattr(step, "key", None) for step in path]]
        return bool(own) and all(leaf is None for leaf in own)

    def _forget_state(self) -> None:
        """A Hugging Face stream starts every later pass from a loaded state, and litdata all that do not end."""
        if getattr(self._dataset, "_starting_state_dict", None) is not None:
            self._dataset._starting_state_dict = None
        if getattr(self.loader, "restore", None) is True:
            self.loader.restore = False
