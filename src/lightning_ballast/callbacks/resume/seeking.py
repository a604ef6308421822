"""Finds a saved position again. It tries each way there, the quickest first, until one gives the saved checksum."""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.checksums import have_the_same_ids, is_data
from lightning_ballast.callbacks.resume.cursor import (
    HEAD_OF_AN_ORDER,
    NO_HEAD,
    Cursor,
    Position,
    Snapshot,
    Source,
    passes_up_to,
)
from lightning_ballast.core.generators import GENERATORS, fingerprint, set_state_of, state_of
from lightning_ballast.core.held_generators import HeldGenerators

Way = Literal["proven", "past its state", "same ids", "trusted state", "other layout", "other samples", "presumed"]
"""How a position was reached. The first two are exact, but in the second the source's own state was not."""

_LARGEST_ORDER = 2**24


class SeekingCursor(Cursor):
    """Also finds a saved position. Each way there is a trial, which is taken back if its checksum is another."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._expected: tuple[Position, Snapshot | None] = self.position, None
        self._undo, self._may_be_behind = Undo([]), False
        self._has_met_the_ids = self._goes_by_ids = False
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
        if (is_found := self._finds_the_start(saved)) and self._reaches(saved):
            return "past its state" if saved.recent else "proven"
        if self._has_met_the_ids:
            return "same ids" if saved.ids_show_order and self._reaches_by_ids(saved, is_found) else None
        return self._has_resumed_by_itself(saved, latest) if source.may_skip and not is_found else None

    @contextmanager
    def sparing_the_generators_of(self, outsiders: list[Any]) -> Iterator[None]:
        """Seeking rewinds all that the source can reach. An outsider's that it has not drawn from is then put back."""
        source, saved = self.source, self._expected[0]
        held = HeldGenerators(source.parts, [source.dataset])
        own = HeldGenerators(source.parts, [source.dataset, *outsiders]).by_name().values()
        before = {name: state_of(each) for name, each in held.by_name().items() if each not in own}
        yield
        rewound, now = [each["generators"] for each in (saved.at_start, saved.recent) if each], held.states()
        for name in before.keys() & now.keys():
            if fingerprint(now[name]) in {fingerprint(states.get(name)) for states in rewound}:
                held.restore({name: before[name]})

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
        passes = passes_up_to(saved, latest)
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
        self.is_resumed, self._has_met_the_ids, self._goes_by_ids = True, False, False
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
        there = replace(saved, head=NO_HEAD, recent=snapshot, start=offset)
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
        return head is None or self._agree(self._checksum(self.peek(head[0]), 0), head[1])

    def _reaches(self, saved: Position) -> bool:
        self._skip(saved.offset - self.position.offset)
        return self.position.offset == saved.offset and self._agree(self.position.checksum, saved.checksum)

    def _agree(self, checksum: int, other: int) -> bool:
        if checksum != other and self._expected[0].has_ids and have_the_same_ids(checksum, other):
            self._has_met_the_ids = True
            return self._goes_by_ids
        return checksum == other

    def _reaches_by_ids(self, saved: Position, has_read_forward: bool) -> bool:
        """No way is exact, as with a time stamp or unseeded noise in the batches, but one may give the same samples."""
        self._goes_by_ids = True
        if has_read_forward:
            return self._reaches(saved)
        self._move(saved)
        self._undo()
        return self._from_recent_state(saved) or (self._finds_the_start(saved) and self._reaches(saved))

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
        """Reads earlier passes again, for as long as they come out the same. Of most streams it reads the heads."""
        reads_all = self._is_order or self.source.is_iterator or self._goes_on_where_it_was_cut(passes[0])
        for summary in passes:
            if not self._open_earlier(summary):
                self._move(Position())
                self._undo()
                return False
            *_, count, has_ended = summary
            self._skip(count + has_ended if reads_all else 1)
        return True

    def _goes_on_where_it_was_cut(self, first: tuple[Any, ...]) -> bool:
        """Whether a pass begins in another way if more was read of the one before, as with a pointer into a file."""
        (_, _, head, *_, has_ended), next_heads = first, []
        if has_ended or head is None:
            return False
        for count in (1, 2):
            if self._open_earlier(first):
                self._skip(count)
                self._open_earlier(first)
                next_heads.append(self._checksum(self._ahead, 0))
            self._move(Position())
            self._undo()
        return len(next_heads) == 2 and not self._agree(*next_heads)

    def _catch_up(self) -> None:
        """A stream that counts its own passes is back at its first one after a restart.

        A trial would cost a live source a batch, so there is none without a sign of that.
        """
        begun = self.position
        self._prepare_trials()
        if self._starts_with(begun.earlier[0][2]) or self._has_met_the_ids or self._undo.sees_a_count_change():
            self._reopen(begun, replays=True)
        if self._has_met_the_ids and not self.position.earlier:  # No earlier pass has come out exactly as before.
            self._goes_by_ids = True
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
        count = HEAD_OF_AN_ORDER if self._is_order else 1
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


class Undo:
    """Notes what some objects hold, so that a call puts it back in place: attributes, containers and generators.

    It cannot rewind a running iterator or the world outside, so whatever follows is checked too.
    """

    def __init__(self, owners: Iterable[object], *, leaving: object = None) -> None:
        self._steps: list[Callable[[], None]] = []
        self._numbers: list[tuple[dict[str, Any], str, int]] = []
        seen, level = {id(leaving)}, list(owners)
        for _ in range(10):
            new = {id(each): each for each in level if id(each) not in seen}
            seen.update(new)
            level = [member for each in new.values() for member in self._note(each)]

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def sees_a_count_change(self) -> bool:
        """Whether an attribute that was a whole number has gone up by one."""
        return any(type(now := owner.get(name)) is int and now == was + 1 for owner, name, was in self._numbers)

    def _note(self, value: Any) -> Iterable[Any]:
        """Returns the members that may hold more."""
        if isinstance(value, GENERATORS):
            self._steps.append(partial(set_state_of, value, state_of(value)))
        elif type(value) in (np.ndarray, Tensor):
            with suppress(TypeError, RuntimeError):
                order = np.asarray(value)
                if (
                    order.ndim == 1
                    and order.dtype.kind == "i"
                    and order.size <= _LARGEST_ORDER
                    and order.flags.writeable
                ):
                    self._steps.append(partial(np.copyto, order, order.copy()))
        elif isinstance(value, list | dict | set | deque) and len(value) <= _LARGEST_ORDER:
            kept = dict(value) if isinstance(value, dict) else list(value)
            self._steps.append(partial(_refill, value, kept))
            members = list(kept.values()) if isinstance(kept, dict) else kept
            # A long container is the data itself, unless it holds buckets that are shuffled in place.
            return members if len(members) <= 100 or type(members[0]) is list else ()
        elif isinstance(value, tuple):
            return value[:100]
        elif not type(value).__name__.endswith("DataLoaderIter") and is_data(value):
            attributes = getattr(value, "__dict__", {})
            self._numbers += [(attributes, name, each) for name, each in attributes.items() if type(each) is int]
            return [attributes]
        return ()


def _refill(container: Any, kept: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - kept.keys():
            del container[key]
        for key, value in kept.items():
            container[key] = value
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(kept)


def _start_of(position: Position) -> Position:
    return Position(position.epoch, position.passes, at_start=position.at_start, earlier=position.earlier)


def _are_equal(first: Any, second: Any) -> bool:
    (ours, shape), (theirs, other_shape) = tree_flatten(first), tree_flatten(second)
    return shape == other_shape and all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))
