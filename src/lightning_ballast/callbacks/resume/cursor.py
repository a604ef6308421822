"""Reads a sampler or a stream as a `for` loop would, knows its position there, and finds that position again.

A position holds a checksum of all that its pass has read. A resume tries the ways back, the quickest first, and takes
the first one that gives the same checksum.
"""

import copy
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._pytree import tree_flatten
from tqdm.auto import tqdm
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.bookmark import pack
from lightning_ballast.callbacks.resume.checks import Undo, checksum_of_batches, checksum_of_indices
from lightning_ballast.core.generators import HeldGenerators

Snapshot = dict[str, Any]
"""The source at one moment: the `offset` and the `checksum`, whether it `has_ended`, its own `state` if it has one, the
`generators` that it holds, and the global ones as it has left them, under `random`."""

Way = Literal["proven", "past its state", "trusted state", "other layout", "other samples", "presumed"]
"""How a position was reached. The first two are exact, but in the second the source's own state was not."""

_READS_BETWEEN_SNAPSHOTS = 8
_STATE_BYTES_A_READ = 100_000
"""A larger state is copied less often."""
_HEAD_OF_AN_ORDER = 32
_REMEMBERED_PASSES = 10_000
_NO_HEAD = (1, -1)
"""No first item has this checksum. It marks a pass whose start this run has not seen."""
_NUMPY: Any = np.random


@dataclass(frozen=True)
class Position:
    """A place in one pass over a source. Beside a longer loader, a shorter one has several passes in an epoch."""

    epoch: int = 0
    passes: int = 0
    offset: int = 0
    """The number of items that were read."""
    checksum: int = 0
    head: tuple[int, int] | None = (0, 0)
    """The number and the checksum of the first items. It is None if there is nothing to check this position by."""
    start: int = 0
    """The offset at which the source has begun, if it is taken to have resumed by itself."""
    at_start: Snapshot | None = None
    recent: Snapshot | None = None
    """It lies some items back, so that those can show whether the source's state is complete."""
    earlier: tuple[tuple[Any, ...], ...] = ()
    """Each earlier pass's epoch, number, head, `format_2` and generators, the items read, and if they were all."""
    format_2: dict[str, Any] | None = None
    """It is set for a pass that began under that format, which seeded the data in another way."""

    @property
    def is_at_start(self) -> bool:
        return self.passes == self.offset == 0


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
    dataset: Any = None
    """If it is given, the items are indices into it, and cheap to read."""
    may_remember: bool = True
    """Whether a pass can depend on the earlier ones."""
    may_skip: bool = True
    """Whether the user's code may have moved it to the saved position."""
    is_iterator: bool = False
    """Whether a pass may go on where the last one has stopped."""
    is_one_shot: bool = False
    """Whether it surely does, so that an item that was looked at cannot be had again."""
    is_quiet: bool = False
    show_progress: Callable[[], None] = lambda: None


class Cursor:
    """Reads a source pass by pass, and keeps its position."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, Position()
        self._is_order = source.dataset is not None
        self._checksum = checksum_of_indices if self._is_order else checksum_of_batches
        self._held = HeldGenerators({})
        self._items: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._random = _OwnRandomNumbers()
        self._has_ended = self._is_reading = self._may_be_empty = False
        self._latest: Snapshot | None = None
        """It stands in for a new snapshot while the source is closed."""
        self._next_recent: Snapshot | None = None
        self._reads = self._reads_between_snapshots = 0

    def begin_pass(self, epoch: int, passes: int) -> None:
        last, earlier = self.snapshot(), self.position.earlier
        if last is not None and self.source.may_remember:
            earlier = _passes_up_to(self.position, last)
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
                # Only this calls `iter`, which starts some iterators again.
                self._items = (item for item in self.source.open(self.position))
                self._random.resume()
            self._ahead += islice(self._items, count)
        self._is_reading = False

    def _advance(self, count: int) -> list[Any]:
        items, at = self.peek(count), self.position
        del self._ahead[:count]
        offset, checksum, head = at.offset + len(items), self._checksum(items, at.checksum), at.head
        if head is not None and head != _NO_HEAD and head[0] < (_HEAD_OF_AN_ORDER if self._is_order else 1):
            head = offset - at.start, checksum
        self.position = replace(at, offset=offset, checksum=checksum, head=head)
        return items

    def _skip(self, count: int) -> None:
        """Reads forward. Only a long read shows its progress bar."""
        size, end = 2**16 if self._is_order else 1, self.position.offset + count
        with tqdm(desc="Reading the data forward", total=count, delay=1, disable=self.source.is_quiet) as bar:
            while self.position.offset < end:
                at = self.position
                is_head = self._is_order and at.offset - at.start < _HEAD_OF_AN_ORDER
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
            log.warning(
                f"The state of the training data's {type(keeper).__name__} cannot be saved, so a resume will read the "
                f"data forward instead. {error}"
            )
            return None
        return state


class SeekingCursor(Cursor):
    """Also finds a saved position. Each way there is a trial, which is taken back if its checksum is another."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._expected: tuple[Position, Snapshot | None] = self.position, None
        self._undo, self._may_be_behind = Undo([]), False
        self.is_resumed = False
        """If not, a state that the source was given is the user's business."""

    @override
    def begin_pass(self, epoch: int, passes: int) -> None:
        super().begin_pass(epoch, passes)
        if self.is_resumed:
            self.source.forget_state()
        if self._may_be_behind and self.position.earlier:
            self._catch_up()
        self._may_be_behind = False
        self.end_trials()

    @override
    def close(self) -> None:
        super().close()
        if self.is_resumed:
            self.source.forget_state()

    def expect(self, saved: Position, latest: Snapshot | None) -> None:
        """Stands at a saved position in name only, until `seek` or `finish` brings the source there."""
        self._move(saved)
        self._expected, self._latest = (saved, latest), latest

    def seek(self, *, trusts_state: bool = False, scale: float | None = None) -> Way | None:
        """Brings the source to the expected position, and tells how. After None, call `restart`.

        With a `scale`, an item of the saved run is so many of this one, and only the source's state can lead there.
        """
        (saved, latest), source = self._expected, self.source
        self._prepare_trials()
        if scale in (None, 1) and self._from_recent_state(saved):
            return "proven"
        if scale is not None:
            return "other layout" if self._jump(saved, latest, scale) else None
        if trusts_state and (saved.recent or saved.head is None) and self._jump(saved, latest):
            return "trusted state"
        if saved.head is None:
            return self._seek_unchecked(saved, latest)
        if self._finds_the_start(saved):
            return ("past its state" if saved.recent else "proven") if self._reaches(saved) else None
        return self._has_resumed_by_itself(saved, latest) if source.may_skip else None

    def restart(self) -> None:
        """Starts the expected position's pass again."""
        saved = replace(self._expected[0], earlier=(), format_2=None)
        is_open_at_start = self._items is not None and self.position.offset == 0
        if is_open_at_start and self.source.keeper is None:  # A live source could not give its first item twice.
            self.position = _start_of(saved)
        else:
            self._reopen(saved, loads_state=True)

    def finish(self) -> None:
        """Gives the source what outlives the expected position's pass, as far as that can be done quickly."""
        (saved, latest), source = self._expected, self.source
        if latest is None:
            return
        source.set_epoch(saved.epoch)
        self._prepare_trials()
        passes = _passes_up_to(saved, latest)
        if self._is_order and (not source.may_remember or self._is_without_memory(passes)):
            pass
        elif source.keeper is not None and latest["state"] is not None:
            # The state of an unfinished pass would make the next one go on inside it, so that pass is read again.
            if latest["has_ended"] or not self._ends_as_before(saved, latest["offset"]):
                self._move(saved)
                self._undo()
                self._carry_over(latest["state"])
        elif not (self._is_order or source.is_iterator):
            self._may_be_behind = True
        elif not self._replay(passes):
            self.expect(Position(saved.epoch), None)
            return
        self._held.restore(latest["generators"])
        self.expect(saved, latest)

    def end_trials(self) -> None:
        """Frees the copies with which a trial could be taken back."""
        self._undo = Undo([])

    def _prepare_trials(self) -> None:
        self.is_resumed = True
        self._held = HeldGenerators(self.source.parts, [self.source.dataset])
        self._undo = Undo(self.source.parts.values(), leaving=self.source.dataset)

    def _from_recent_state(self, saved: Position) -> bool:
        return saved.recent is not None and self._load(saved, saved.recent, until=saved.offset, checks=True)

    def _jump(self, saved: Position, latest: Snapshot | None, scale: float = 1) -> bool:
        """Takes the source's own state on trust."""
        if (snapshot := latest if latest and latest["offset"] == saved.offset else saved.recent) is None:
            return False
        skipped, offset = int((saved.offset - snapshot["offset"]) * scale), int(saved.offset * scale)
        snapshot = snapshot | {"offset": offset - skipped}
        there = replace(saved, head=_NO_HEAD, recent=snapshot, start=offset)
        return self._load(there, snapshot, until=offset)

    def _load(self, saved: Position, snapshot: Snapshot, *, until: int, checks: bool = False) -> bool:
        """Reads from a snapshot's state up to an offset, and leaves no trace if that fails."""
        if snapshot["state"] is None:
            return False
        self._move(replace(saved, offset=snapshot["offset"], checksum=snapshot["checksum"]))
        try:
            self._held.restore(snapshot["generators"])
            self.source.keeper.load_state_dict(copy.deepcopy(snapshot["state"]))
            self._random.to_resume = snapshot["random"]
            self.peek(1)
            self._skip(until - self.position.offset)
            if not checks or self._reaches(saved):
                return True
        except Exception as error:  # Each loader refuses a state with an error of its own.
            log.info(f"The training data does not take its saved state: {error!r}")
        self._move(saved)
        self._undo()
        return False

    def _carry_over(self, state: Any) -> None:
        """Loads a state from the end of a pass. What outlives a pass must arrive, and its position must not."""
        try:
            (keeper := self.source.keeper).load_state_dict(copy.deepcopy(state))
            if self.source.parts.get("loader", self) is keeper:
                iter(keeper)  # A loader hands its state to the next iterator.
        except Exception:  # The data has changed, so it starts afresh.
            self._undo()
        self.source.forget_state()
        self._may_be_empty = True

    def _ends_as_before(self, saved: Position, end: int) -> bool:
        if saved.recent is not None:
            return self._load(saved, saved.recent, until=end)
        with suppress(Exception):  # The source may rely on a hook that has not run yet.
            if saved.head is not None and self._finds_the_start(saved):
                self._skip(end - self.position.offset)
                return True
        return False

    def _finds_the_start(self, saved: Position) -> bool:
        """Opens the source in each way that may give the same first items again."""
        # Replaying is the dearest way for a stream. For an order it is cheap, and a short head may mislead.
        replays_first = self._is_order or self.source.is_iterator or not saved.offset
        attempts = [(False, True)] if saved.at_start and saved.at_start["state"] is not None else []
        attempts.append((replays_first, False))
        if not replays_first and saved.earlier and self.source.may_remember:
            attempts.append((True, False))
        for replays, loads_state in attempts:
            self._reopen(saved, replays=replays, loads_state=loads_state)
            if self._starts_with(saved.head):
                self.position = replace(self.position, offset=saved.start)
                return True
        return False

    def _reopen(self, saved: Position, *, replays: bool = False, loads_state: bool = False) -> None:
        """Goes to the start of a position's pass."""
        self._move(_start_of(saved))
        self._undo()
        if replays and self.source.may_remember and saved.earlier and not self._is_without_memory(saved.earlier):
            if self._replay(saved.earlier):
                self.source.set_epoch(saved.epoch)
            else:
                saved = replace(saved, earlier=())
        self._move(replace(_start_of(saved), format_2=saved.format_2))
        at_start = saved.at_start or {"state": None, "generators": {}}
        if loads_state and at_start["state"] is not None:
            self._carry_over(at_start["state"])
        self._held.restore(at_start["generators"])

    def _starts_with(self, head: tuple[int, int] | None) -> bool:
        return head is None or self._checksum(self.peek(head[0]), 0) == head[1]

    def _reaches(self, saved: Position) -> bool:
        self._skip(saved.offset - self.position.offset)
        return (self.position.offset, self.position.checksum) == (saved.offset, saved.checksum)

    def _open_earlier(self, summary: tuple[Any, ...]) -> bool:
        epoch, passes, head, format_2, generators, *_ = summary
        self._move(Position(epoch, passes, format_2=format_2))
        self._held.restore(generators or {})
        with suppress(Exception):  # That epoch's files may be gone, or a hook that it relies on may not have run.
            self.source.set_epoch(epoch)
            self.peek(1)
            return self._starts_with(head)
        return False

    def _is_without_memory(self, passes: tuple[tuple[Any, ...], ...]) -> bool:
        """Whether the last of some passes comes out the same without those before it."""
        if len(passes) == 1 or passes[-1][2] is None or self.source.is_iterator:
            return False
        is_same = self._open_earlier(passes[-1])
        self._move(Position())
        self._undo()
        return is_same

    def _replay(self, passes: tuple[tuple[Any, ...], ...]) -> bool:
        """Reads earlier passes again, for as long as they come out the same. Of a stream it reads only their heads."""
        for summary in passes:
            if not self._open_earlier(summary):
                self._move(Position())
                self._undo()
                return False
            *_, count, has_ended = summary
            self._skip(count + has_ended if self._is_order or self.source.is_iterator else 1)
        return True

    def _catch_up(self) -> None:
        """A stream that counts its own passes is back at its first one after a restart.

        A trial would cost a live source a batch, so there is none without a sign of that.
        """
        begun = self.position
        self._prepare_trials()
        if self._starts_with(begun.earlier[0][2]) or self._undo.sees_a_count_change():
            self._reopen(begun, replays=True)

    def _has_resumed_by_itself(self, saved: Position, latest: Snapshot | None) -> Way | None:
        if latest is not None and latest["offset"] > saved.offset:  # The items after the position are known.
            if self._items is None or len(saved.earlier) > 0:
                self._reopen(saved)
            if self._checksum(self.peek(latest["offset"] - saved.offset), saved.checksum) != latest["checksum"]:
                return None
            self.position = replace(saved, recent=None)
            return "proven"
        if not self._begins_alike_twice(saved):
            return None
        self.position = replace(self.position, offset=saved.offset, start=saved.offset)
        return "presumed"

    def _begins_alike_twice(self, saved: Position) -> bool:
        """It leaves the source open at the start of the pass."""
        if self.source.is_iterator or not self.source.may_skip:
            return True
        count = _HEAD_OF_AN_ORDER if self._is_order else 1
        self._reopen(saved)
        first = self._checksum(self.peek(count), 0)
        self._reopen(saved)
        return self._starts_with((count, first))

    def _seek_unchecked(self, saved: Position, latest: Snapshot | None) -> Way | None:
        """The position has no checksum, as when an earlier release or another rank has saved it."""
        state = latest["state"] if latest and saved.offset else None
        order = (saved.format_2 or {}).get("order")
        if saved.offset and state is None and order is None and not self._begins_alike_twice(saved):
            return None
        self._reopen(saved, replays=True, loads_state=True)
        if order is not None and order != zlib.crc32(repr(self.peek(64)).encode()):
            return None
        self._skip(saved.offset)
        # Reading forward also rebuilds what a state omits. It has led to the same place if the states are equal.
        if state is None or _are_equal(self._own_state(), state):
            return "proven"
        self._move(saved)
        self._undo()
        return "proven" if self._jump(saved, latest) else None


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


def _start_of(position: Position) -> Position:
    return Position(position.epoch, position.passes, at_start=position.at_start, earlier=position.earlier)


def _passes_up_to(position: Position, last: Snapshot) -> tuple[tuple[Any, ...], ...]:
    """Only the first and the latest keep their generators, since a replay and a trial begin with those."""
    earlier = list(position.earlier[-_REMEMBERED_PASSES:])
    if len(earlier) > 1:
        earlier[-1] = (*earlier[-1][:4], None, *earlier[-1][5:])
    generators = position.at_start and position.at_start["generators"]
    own = position.epoch, position.passes, position.head, position.format_2, generators
    return (*earlier, (*own, last["offset"], last["has_ended"]))


def _are_equal(first: Any, second: Any) -> bool:
    (ours, shape), (theirs, other_shape) = tree_flatten(first), tree_flatten(second)
    return shape == other_shape and all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))
