"""What the Trainer reads in place of a training loader."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_ballast.core.generators import derive


@dataclass
class Setting:
    """What the feeds of one run share."""

    share: int
    shares: int
    """The number of data-parallel ranks."""
    accumulation: int
    seed: int = 0
    seed_class: int = 0
    """It is the same on the ranks that the user has seeded alike, which a sampler of the user's may rely on."""
    has_endless_loaders: bool = False
    """Lightning then fetches one batch ahead."""
    show_progress: Callable[[], None] = lambda: None
    """It tells a watchdog that a long read is no hang."""


class Feed(ABC):
    """Gives a loader's batches from any position on. It gives none until `begin_epoch`.

    Beside a longer loader, Lightning reads a shorter one several times in an epoch. Each time is a pass.
    """

    def __init__(self, loader: Any, number: int, setting: Setting) -> None:
        self.loader, self.setting, self._number = loader, setting, number
        self.epoch = self.passes = self.offset = 0
        self.is_open = self._is_exhausted = False
        self._batches: Iterator[Any] | None = None
        self._before_last_fetch: dict[str, Any] = {}
        self._indices_given: deque[Any] = deque([None, None], maxlen=2)

    @abstractmethod
    def __len__(self) -> int:
        """The batches in a pass. It raises `TypeError` if that is not known."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a saved position depends on."""

    @abstractmethod
    def objection(self, saved: dict[str, Any]) -> str:
        """Why a position that was saved under another description is of no use, or nothing."""

    @abstractmethod
    def translate(self, saved: dict[str, Any]) -> None:
        """Follows `restore`, for a position from another description to which it has no objection."""

    @abstractmethod
    def batches_done(self) -> int:
        """The place of this position among this rank's batches of the epoch."""

    @abstractmethod
    def guess_position(self, epoch: int, batches: int) -> None:
        """For a checkpoint that says no more than how many batches of the epoch have run."""

    def position(self, *, before_last_fetch: bool = False) -> dict[str, Any]:
        if before_last_fetch:
            return self._before_last_fetch
        return {"epoch": self.epoch, "passes": self.passes, "offset": self.offset}

    def latest_indices(self, *, is_ahead: bool) -> Any:
        """The dataset indices of the running batch, or None. If Lightning `is_ahead`, it has fetched the next one."""
        if self._is_exhausted and not self.setting.has_endless_loaders:  # A longer loader goes on alone.
            return None
        return self._indices_given[0 if is_ahead else 1]

    def restore(self, position: dict[str, Any]) -> None:
        self.epoch, self.passes, self.offset = position["epoch"], position["passes"], position["offset"]

    def begin_epoch(self, epoch: int, *, resumes: bool) -> None:
        if not resumes:
            self._begin_pass(epoch, 0)
        self.is_open = True

    def close(self) -> None:
        """Ends the loader's workers."""
        self.is_open, self._batches = False, None

    def __iter__(self) -> "Feed":
        if self.is_open and self._is_exhausted:
            self._begin_pass(self.epoch, self.passes + 1)
        return self

    def __next__(self) -> Any:
        if not self.is_open:
            raise StopIteration
        if self._may_be_prefetched():
            self._before_last_fetch = self.position()
        try:
            if self._batches is None:
                self._batches = self._read()
            return next(self._batches)
        except StopIteration:
            self._is_exhausted = True
            raise

    @abstractmethod
    def _read(self) -> Iterator[Any]:
        """The rest of this pass. It moves `offset` on before it yields a batch."""

    def _may_be_prefetched(self) -> bool:
        return True

    def _begin_pass(self, epoch: int, passes: int) -> None:
        self.epoch, self.passes, self.offset = epoch, passes, 0
        self._batches, self._is_exhausted = None, False

    def _seed_for(self, *what: object) -> int:
        return derive(self.setting.seed, self._number, self.epoch, self.passes, *what)


class AroundADataset:
    """A `worker_init_fn` can take this for the user's dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name == "dataset" else self.dataset, name, value)


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(loader: Any, epoch: int) -> None:
    """Tells a loader's samplers the epoch, as Lightning would."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    for sampler in {id(each): each for each in samplers}.values():
        if callable(method := getattr(sampler, "set_epoch", None)):
            method(epoch)
