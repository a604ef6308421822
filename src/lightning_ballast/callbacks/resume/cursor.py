"""Reads a sampler or a stream as a `for` loop would, and keeps its position with a checksum of all that was read."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_ballast import log
from lightning_ballast.callbacks.resume.bookmark import pack
from lightning_ballast.callbacks.resume.checksums import (
    Checksum,
    Excerpt,
    checksum_of_batches,
    checksum_of_indices,
    have_the_same_ids,
    tell_samples_apart,
)
from lightning_ballast.core.held_generators import HeldGenerators

Snapshot = dict[str, Any]
"""The source at one moment: the `offset` and the `checksum`, whether it `has_ended`, its own `state` if it has one, the
`generators` that it holds, and the global ones as it has left them, under `random`."""

_READS_BETWEEN_SNAPSHOTS = 8
_STATE_BYTES_A_READ = 100_000
"""A larger state is copied less often."""
HEAD_OF_AN_ORDER = 32
_BATCHES_TO_FIND_IDS = 8
_REMEMBERED_PASSES = 10_000
MOST_KEPT_BATCHES = 256
"""Trials read more than these only from a source that repeats itself."""
NO_HEAD = (1, -1)
"""No first item has this checksum. It marks a pass whose start this run has not seen."""
_NUMPY: Any = np.random


class EarlierPass(NamedTuple):
    """What it takes to read a pass again. Most fields are those of its last `Position`."""

    epoch: int
    passes: int
    head: tuple[int, int] | None
    format_2: dict[str, Any] | None
    generators: dict[str, Any] | None
    items: int
    has_ended: bool


@dataclass(frozen=True)
class Position:
    """A place in one pass over a source. Beside a longer loader, a shorter one has several passes in an epoch."""

    epoch: int = 0
    passes: int = 0
    offset: int = 0
    """The number of items that were read."""
    checksum: Checksum = 0
    head: tuple[int, int] | None = (0, 0)
    """The number and the checksum of the first items. It is None if there is nothing to check this position by."""
    first_fields: tuple[int, ...] = ()
    """The checksums of the first batch's fields."""
    has_ids: bool = False
    """Whether the first batches differ in their ids, so that those alone can show where in a pass a batch lies."""
    ids_show_order: bool = False
    """Whether those also show which samples came. A counter is the same in any order."""
    start: int = 0
    """The offset at which the source has begun, if it was not read from the start of the pass."""
    step: int | None = None
    """The run's step when the source was opened."""
    at_start: Snapshot | None = None
    recent: Snapshot | None = None
    """It lies some items back, so that those can show whether the source's state is complete."""
    earlier: tuple[EarlierPass, ...] = ()
    format_2: dict[str, Any] | None = None
    """It is set for a pass that began under that format, which seeded the data in another way."""

    @property
    def is_at_start(self) -> bool:
        return self.passes == self.offset == 0

    def at_its_start(self) -> "Position":
        return Position(self.epoch, self.passes, at_start=self.at_start, earlier=self.earlier)

    def export(self) -> dict[str, Any]:
        earlier = tuple(map(tuple, self.earlier))
        return vars(self) | {"checksum": int(self.checksum), "recent": exported(self.recent), "earlier": earlier}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Position":
        return replace(cls(**saved), earlier=tuple(EarlierPass(*each) for each in saved["earlier"]))


@dataclass
class Source:
    """What a `Cursor` reads."""

    open: Callable[[Position], Iterable[Any]]
    """It seeds the global generators for the pass, and returns what to iterate over."""
    set_epoch: Callable[[int], None]
    parts: dict[str, Any] = field(default_factory=dict)
    """The user's objects that reading may change."""
    keeper: Any = None
    """The one among them that has a `state_dict`."""
    forget_state: Callable[[], None] = lambda: None
    """It keeps a state that was loaded for one pass out of the next."""
    is_a_mere_count: Callable[[Any], bool] = lambda _: False
    """Whether the keeper would reach such a state by reading forward, and with no check."""
    order_no_more: Callable[[], bool] = lambda: False
    """It lets the open pass end with what was loaded ahead, and tells if it could."""
    dataset: Any = None
    """If it is given, the items are indices into it, and cheap to read."""
    may_remember: bool = True
    """Whether a pass can depend on the earlier ones."""
    remembers_in_workers: bool = False
    """Whether that memory lies in other processes, where no sign of it can be seen."""
    may_skip: bool = True
    """Whether the user's code may have moved it to the saved position."""
    is_iterator: bool = False
    """Whether a pass may go on where the last one has stopped."""
    is_one_shot: bool = False
    """Whether it surely does, so that an item that was looked at cannot be had again."""
    wrapped_iterators: Callable[[], list[object]] = list
    """Those that it now holds further in, if they are the only sign that it `is_iterator`."""
    is_live: bool = False
    """Whether it may give each item only once. It is then opened a second time only after it has repeated one."""
    is_quiet: bool = False
    show_progress: Callable[[], None] = lambda: None
    step: Callable[[], int] = int
    showing_step: Callable[[int], AbstractContextManager[Any]] = nullcontext
    """Inside the block, the user's code takes the run to be at that step."""


class Cursor:
    """Reads a source pass by pass, and keeps its position."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, Position()
        self._is_order = source.dataset is not None
        self._checksum: Callable[[list[Any], Checksum], Checksum] = (
            checksum_of_indices if self._is_order else checksum_of_batches
        )
        self._held = HeldGenerators({})
        self._items: Iterator[Any] | None = None
        self._last_excerpt = 0, Excerpt(None)
        """An offset, and the batch before it."""
        self._ahead: list[Any] = []
        self._tried: list[Any] | None = None
        """All that a resume's trials have read from a stream, until that has repeated a batch of the saved run."""
        self._random = _OwnRandomNumbers()
        self._has_ended = self._is_reading = self._may_be_empty = False
        self._latest: Snapshot | None = None
        """It stands in for a new snapshot while the source is closed."""
        self._next_recent: Snapshot | None = None
        self._reads = self._reads_between_snapshots = 0

    def begin_pass(self, epoch: int, passes: int) -> None:
        last, earlier = self.snapshot(), self.position.earlier
        if last is not None and self.source.may_remember:
            earlier = passes_up_to(self.position, last)
        self._held = HeldGenerators(self.source.parts, [self.source.dataset])
        at_start = {"state": (last or self.position.at_start or {}).get("state"), "generators": self._held.states()}
        self._move(Position(epoch, passes, at_start=at_start, earlier=earlier))

    def peek(self, count: int) -> list[Any]:
        """The next items, or fewer at the end of the pass. They stay to be taken."""
        if (missing := count - len(self._ahead)) > 0 and not self._has_ended:
            self._read(missing)
            if self._may_be_empty and not self._ahead:  # A loaded state has made it finish the pass before.
                self._items = None
                self._read(missing)
            self._may_be_empty, self._has_ended = False, len(self._ahead) < count
        return self._ahead[:count]

    def take(self, count: int) -> list[Any]:
        self._reads += 1
        if self.source.keeper is not None and self._items is not None and not self._ahead:
            self._keep_a_recent_snapshot()
        return self._advance(count)

    def snapshot(self) -> Snapshot | None:
        """None if nothing was read in this pass, or if a read has failed halfway."""
        if self._items is None or self._is_reading:
            return self._latest
        return {
            "offset": self.position.offset + len(self._ahead),
            "checksum": self._checksum(self._ahead, self.position.checksum),
            "has_ended": self._has_ended,
            "state": self._own_state(),
            "generators": self._held.states(),
            "random": self._random.state(),
        }

    def close(self) -> None:
        self._items = None

    def _move(self, position: Position) -> None:
        self.position, self._reads = position, 0
        self._items = self._random.to_resume = self._latest = self._next_recent = None
        self._has_ended = self._is_reading = False
        if not self.source.is_one_shot:
            self._ahead = []

    def _read(self, count: int) -> None:
        self._is_reading = True
        with self._random.in_place() if self.source.parts else nullcontext():
            if self._items is None:
                self.position = replace(self.position, step=self.source.step())
                # Only this calls `iter`, which starts some iterators again.
                self._items = (item for item in self.source.open(self.position))
                self._random.resume()
            self._ahead += (items := list(islice(self._items, count)))
        if self._tried is not None:
            self._tried = self._tried + items if len(self._tried) < MOST_KEPT_BATCHES else None
        self._is_reading = False

    def _advance(self, count: int) -> list[Any]:
        items, at = self.peek(count), self.position
        del self._ahead[:count]
        read = items if self._is_order else [Excerpt(batch) for batch in items]
        offset, checksum, head = at.offset + len(items), self._checksum(read, at.checksum), at.head
        if head is not None and head != NO_HEAD and head[0] < (HEAD_OF_AN_ORDER if self._is_order else 1):
            head = offset - at.start, int(checksum)
        self.position = replace(at, offset=offset, checksum=checksum, head=head)
        if read and not self._is_order and at.offset < _BATCHES_TO_FIND_IDS:
            self._look_for_ids(read[-1])
        return items

    def _look_for_ids(self, excerpt: Excerpt) -> None:
        """Compares the batch that was just read with the first one, and with the one before it."""
        at, (offset, before) = self.position, self._last_excerpt
        if at.head is None or at.start or (at.has_ids and at.ids_show_order):
            return
        self._last_excerpt = at.offset, excerpt
        if at.offset == 1:
            self.position = replace(at, first_fields=excerpt.checksums())
            return
        differ = not have_the_same_ids(checksum_of_batches([excerpt]), at.head[1])
        show_order = offset == at.offset - 1 and tell_samples_apart(before, excerpt)
        self.position = replace(at, has_ids=at.has_ids or differ, ids_show_order=at.ids_show_order or show_order)

    def _skip(self, count: int) -> None:
        """Reads forward. Only a long read shows its progress bar."""
        size, end = 1024 if self._is_order else 1, self.position.offset + count
        with tqdm(desc="Reading the data forward", total=count, delay=1, disable=self.source.is_quiet) as bar:
            while self.position.offset < end:
                at = self.position
                is_head = self._is_order and at.offset - at.start < HEAD_OF_AN_ORDER
                if not (items := self._advance(min(1 if is_head else size, end - at.offset))):
                    return
                bar.update(len(items))
                self.source.show_progress()

    def _keep_a_recent_snapshot(self) -> None:
        if self._reads > max(self._reads_between_snapshots, _READS_BETWEEN_SNAPSHOTS):
            self.position = replace(self.position, recent=self._next_recent or self.position.recent)
            self._next_recent, self._reads = self.snapshot(), 1

    def _own_state(self) -> Any:
        """A state only saves time, so one that cannot be had or saved is done without."""
        if (keeper := self.source.keeper) is None:
            return None
        try:
            state = copy.deepcopy(keeper.state_dict())
            if not self._reads_between_snapshots:
                self._reads_between_snapshots = 1 + len(pack(state, "It")) // _STATE_BYTES_A_READ
        except Exception as error:
            self.source.keeper = None
            log.info(
                f"The state of the training data's {type(keeper).__name__} cannot be saved, so a resume will read the "
                f"data forward instead. {error}"
            )
            return None
        if self.source.is_a_mere_count(state):
            self.source.keeper = state = None
        return state


class _OwnRandomNumbers:
    """The global generators as a source has left them. So its order does not depend on what else draws numbers."""

    def __init__(self) -> None:
        self._numpy = np.random.MT19937(0)  # To swap it is far quicker than to copy numpy's state.
        self._others: tuple[Any, Any] | None = None
        self.to_resume: dict[str, Any] | None = None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outer = _NUMPY.get_bit_generator()
        _NUMPY.set_bit_generator(self._numpy)
        if self._others is not None:
            torch.set_rng_state(self._others[0])
            random.setstate(self._others[1])
        try:
            yield
        finally:
            _NUMPY.set_bit_generator(outer)
            self._others = torch.get_rng_state(), random.getstate()

    def state(self) -> dict[str, Any] | None:
        return self._others and {"torch": self._others[0], "python": self._others[1], "numpy": self._numpy.state}

    def resume(self) -> None:
        """A source that was opened in mid-pass has been seeded for the pass's start, and this moves it on."""
        if (state := self.to_resume) is not None:
            torch.set_rng_state(state["torch"])
            random.setstate(state["python"])
            self._numpy.state, self.to_resume = state["numpy"], None


def passes_up_to(position: Position, last: Snapshot) -> tuple[EarlierPass, ...]:
    """Only the first and the latest keep their generators, since a replay and a trial begin with those."""
    earlier = list(position.earlier[-_REMEMBERED_PASSES:])
    if len(earlier) > 1:
        earlier[-1] = earlier[-1]._replace(generators=None)
    generators = position.at_start and position.at_start["generators"]
    own = position.epoch, position.passes, position.head, position.format_2, generators
    return (*earlier, EarlierPass(*own, last["offset"], last["has_ended"]))


def exported(snapshot: Snapshot | None) -> Snapshot | None:
    return snapshot and snapshot | {"checksum": int(snapshot["checksum"])}
