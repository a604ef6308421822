"""Any loader that cannot be read by index. It goes on from a state of its own, or is read forward."""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.feed import AroundADataset, Feed, Setting, length_of, set_epoch
from lightning_ballast.classes import is_a
from lightning_ballast.core.generators import host_state, seed_host, set_host_state

_END = object()


class StreamFeed(Feed):
    """Its `offset` counts this rank's batches."""

    def __init__(self, loader: Any, number: int, setting: Setting) -> None:
        super().__init__(loader, number, setting)
        self._accumulation, self._is_sized = setting.accumulation, length_of(loader) is not None
        self._dataset = getattr(loader, "dataset", loader)
        has_workers = getattr(loader, "num_workers", 0) > 0
        self._reader = loader
        if has_workers and is_a(loader, "StatefulDataLoader") and _has_state(self._dataset):
            self._reader = copy.copy(loader)
            vars(self._reader)["dataset"] = _WithRandomState(self._dataset)
        # With workers, the dataset's state is in their processes.
        owners = [self._reader] if has_workers or not isinstance(loader, DataLoader) else [loader, self._dataset]
        self._keeper: Any = next(filter(_has_state, owners), None)
        self._state: Any = None
        """The state before this pass's first read."""
        self._must_load = False
        self._fetched_in_all = 0
        """An iterator goes on where the last epoch left it."""
        if getattr(loader, "persistent_workers", False):
            log.warning(
                "A stream's persistent workers carry their random state from one epoch to the next, so a resume after "
                "the first epoch is not exact if they draw random numbers. Use `persistent_workers=False`."
            )

    @override
    def __len__(self) -> int:
        return len(self.loader)

    @override
    def describe(self) -> dict[str, Any]:
        is_list = isinstance(self.loader, Sequence)
        return {
            "kind": "a list" if is_list else "a stream with a state" if self._keeper is not None else "a stream",
            "batches": length_of(self.loader),
            "batch_size": getattr(self.loader, "batch_size", None),
            "workers": getattr(self.loader, "num_workers", 0),
            "shares": self.setting.shares,
            "accumulation": self._accumulation,
        }

    @override
    def objection(self, saved: dict[str, Any]) -> str:
        own = self.describe()
        if saved["kind"] != own["kind"]:
            return f"its data was {saved['kind']}, and is now {own['kind']}"
        if saved["shares"] != own["shares"] and own["kind"] != "a list":
            return f"it is a stream that {saved['shares']} ranks have read, and there are now {own['shares']}"
        for key, words in (("batches", "length"), ("batch_size", "batch size"), ("workers", "number of workers")):
            if saved[key] != own[key]:
                return f"its {words} was {saved[key]}, and is now {own[key]}"
        return ""

    @override
    def translate(self, saved: dict[str, Any]) -> None:
        if saved["accumulation"] != self._accumulation:
            log.warning("The accumulation has changed, so the data goes on where it was, with another global batch.")

    @override
    def batches_done(self) -> int:
        return self.passes * (length_of(self.loader) or 0) + self.offset

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        self._begin_pass(epoch, 0)
        if isinstance(self.loader, Sequence):
            self.passes, self.offset = divmod(batches, len(self.loader) or 1)

    def adopt_state(self, states: list[Any]) -> None:
        """Takes its own from the states that Lightning has saved for the loaders that have one."""
        if states and _has_state(self.loader):
            self.loader.load_state_dict(states.pop(0))
            self._reader = self._keeper = self.loader

    @override
    def position(self, *, before_last_fetch: bool = False) -> dict[str, Any]:
        if before_last_fetch:
            return super().position(before_last_fetch=True)
        return super().position() | {"state": self._present_state(), "fetched_in_all": self._fetched_in_all}

    @override
    def restore(self, position: dict[str, Any]) -> None:
        super().restore(position)
        self._state, self._fetched_in_all, self._must_load = position["state"], position["fetched_in_all"], True

    @override
    def close(self) -> None:
        super().close()
        self._forget_loaded_state()
        if isinstance(self._reader, DataLoader):
            self._reader._iterator = None  # It holds the persistent workers.

    @override
    def _may_be_prefetched(self) -> bool:
        return self._keeper is None or not self._is_sized or self.setting.has_endless_loaders

    @override
    def _begin_pass(self, epoch: int, passes: int) -> None:
        self._state = self._present_state()
        super()._begin_pass(epoch, passes)

    def _present_state(self) -> Any:
        if self._keeper is None or self._batches is None:
            return self._state
        return copy.deepcopy(self._keeper.state_dict())

    @override
    def _read(self) -> Iterator[Any]:
        set_epoch(self.loader, self.epoch)
        must_load, self._must_load = self._must_load, False
        if must_load and self._state is not None:
            batches = self._from_state()
        else:
            self._forget_loaded_state()
            batches = self._start()
            self._read_forward(batches, self._fetched_in_all if must_load and batches is self.loader else self.offset)
        while (batch := self._fetch(batches, self.offset)) is not _END:
            self.offset += 1
            self._fetched_in_all += 1
            yield batch

    def _start(self) -> Iterator[Any]:
        seed = self._seed_for("stream", self.setting.seed_class)
        seed_host(seed)
        if isinstance(self._reader, DataLoader) and self._reader.generator is not None:
            self._reader.generator.manual_seed(seed)
        return iter(self._reader)

    def _fetch(self, batches: Iterator[Any], offset: int) -> Any:
        # A stream's first read may shuffle what the ranks then share out, so it is seeded as the user seeded them.
        seed_host(self._seed_for("batch", offset, self.setting.share if offset else self.setting.seed_class))
        return next(batches, _END)

    def _read_forward(self, batches: Iterator[Any], count: int) -> None:
        is_quiet = self.setting.share > 0 or count == 0
        for offset in tqdm(range(count), "Reading the stream forward", unit="batch", delay=1, disable=is_quiet):
            self.setting.show_progress()
            if self._fetch(batches, offset) is _END:
                return

    def _from_state(self) -> Iterator[Any]:
        self._keeper.load_state_dict(self._state)
        if self.offset:
            return self._start()
        # The state is from the end of the last pass. What outlives a pass must arrive, and the position must not.
        if self._keeper is self._reader:
            self._start()
        self._forget_loaded_state()
        batches = self._start()
        first = self._fetch(batches, 0)
        return self._start() if first is _END else chain([first], batches)

    def _forget_loaded_state(self) -> None:
        """A Hugging Face stream would start every later epoch from the state that it was once given."""
        if getattr(self._dataset, "_starting_state_dict", None) is not None:
            self._dataset._starting_state_dict = None


class _WithRandomState(AroundADataset, IterableDataset[Any]):
    """torchdata saves the state of each worker's dataset, and this adds that worker's generators to it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def state_dict(self) -> dict[str, Any]:
        return {"dataset": self.dataset.state_dict(), "random": host_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state["dataset"])
        set_host_state(state["random"])


def _has_state(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
