"""Goes back to the start of a saved pass, which may depend on all the passes before it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from typing_extensions import override

from lightning_ballast.callbacks.resume.checksums import Checksum, have_the_same_ids
from lightning_ballast.callbacks.resume.cursor import MOST_KEPT_BATCHES, Cursor, EarlierPass, Position, Snapshot, Source
from lightning_ballast.callbacks.resume.undo import Undo
from lightning_ballast.core.held_generators import HeldGenerators


class RewindingCursor(Cursor):
    """Also opens a saved pass again. Each attempt is a trial, which is taken back if other items come."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._expected: tuple[Position, Snapshot | None] = self.position, None
        self._undo = Undo([])
        self._iterators: list[object] = []
        """The wrapped ones from before the trials, until an opening has shown whether the source keeps them."""
        self._may_be_behind = False
        """Whether the source lacks the passes that an earlier run has made, and it is not known if that matters."""
        self._has_replayed = False
        """Whether the latest opening came after a replay of the earlier passes."""
        self._has_met_the_ids = False
        """Whether a trial has given the saved ids, but other values beside them."""
        self._goes_by_ids = False
        """Whether that is good enough."""
        self.is_resumed = False
        """If not, a state that the source was given is the user's business."""

    @override
    def begin_pass(self, epoch: int, passes: int) -> None:
        super().begin_pass(epoch, passes)
        if self.is_resumed:
            self.source.forget_state()
        if self._may_be_behind and self.position.earlier:
            self._catch_up()
        self._may_be_behind, self._undo, self._iterators = False, Undo([]), []

    @override
    def close(self) -> None:
        super().close()
        if self.is_resumed:
            self.source.forget_state()

    def expect(self, saved: Position, latest: Snapshot | None) -> None:
        """Stands at a saved position in name only, until the source is brought there."""
        self._move(saved)
        self._expected, self._latest = (saved, latest), latest

    def restart(self) -> None:
        """Starts the expected position's pass again."""
        saved = replace(self._expected[0], earlier=(), format_2=None)
        is_open_at_start = self._items is not None and self.position.offset == self.position.start
        has_a_state = self.source.keeper is not None and (saved.at_start or {}).get("state") is not None
        if is_open_at_start and not has_a_state:  # A live source could not give its first item twice.
            self.position = saved.at_its_start()
        else:
            self._reopen(saved, loads_state=True)

    def unseen(self) -> list[Any]:
        """The batches that trials have dropped, unless the source has shown that it can give a batch again."""
        if not self._tried or len(self._tried) <= len(self._ahead):
            return []
        self.peek(1)
        tried = self._tried or []
        has_repeated = len({int(self._checksum([batch], 0)) for batch in tried}) < len(tried)
        return [] if has_repeated else tried[: len(tried) - len(self._ahead)]

    def end_trials(self, giving_back: int = 0) -> None:
        """Puts so many of the unseen batches before the others, and frees what the trials have kept."""
        if giving_back:
            self._ahead[:0] = self.unseen()[:giving_back]
        self._undo, self._tried, self._iterators = Undo([]), None, []

    def _begin_trials(self) -> None:
        self.is_resumed, self._has_met_the_ids, self._goes_by_ids = True, False, False
        self._tried = None if self._is_order else []
        self._held = HeldGenerators(self.source.parts, [self.source.dataset])
        self._undo = Undo(self.source.parts.values(), leaving=self.source.dataset)
        self._iterators = self.source.wrapped_iterators()

    def _notices_renewed_iterators(self) -> bool:
        """Whether the first opening has replaced all wrapped iterators. If so, it no longer counts as an iterator."""
        before, self._iterators = self._iterators, []
        if is_renewed := bool(before) and set(map(id, before)).isdisjoint(map(id, self.source.wrapped_iterators())):
            self.source.is_iterator = False
        return is_renewed

    def _take_back(self, position: Position) -> None:
        """Closes the source, and leaves it as it was before the trials."""
        if self._tried and self._items is not None and not self._is_reading and self.source.order_no_more():
            self.peek(MOST_KEPT_BATCHES)
        self._move(position)
        self._undo()

    def _agree(self, checksum: Checksum, saved: Checksum) -> bool:
        agrees = int(checksum) == int(saved)
        if not agrees and self._expected[0].has_ids and have_the_same_ids(checksum, saved):
            self._has_met_the_ids, agrees = True, self._goes_by_ids
        if agrees and int(saved):
            self._tried = None
        return agrees

    def _starts_with(self, head: tuple[int, int] | None) -> bool:
        if head is None:  # What follows is read forward on trust.
            self._tried = None
        return head is None or self._agree(self._checksum(self.peek(head[0]), 0), head[1])

    def _finds_the_start(self, saved: Position) -> bool:
        """Opens the source in each way that may give the saved first items: by its state, afresh, or after a replay."""
        if saved.at_start and saved.at_start["state"] is not None and self._opens_as_before(saved, loads_state=True):
            return True
        # Replaying is the dearest way for a stream. For an order it is cheap, and a short head may mislead.
        if self._is_order or self.source.is_iterator:
            is_there = self._opens_as_before(saved, replays=True)
            self._notices_renewed_iterators()
            return is_there
        if (is_there := self._opens_as_before(saved)) and saved.offset:
            return True
        if saved.earlier and self.source.may_remember and self._is_worth_a_replay(saved, self._undo.sees_a_change):
            return self._opens_as_before(saved, replays=True)
        return is_there

    def _opens_as_before(self, saved: Position, **how: bool) -> bool:
        self._reopen(saved, **how)
        if has_its_head := self._starts_with(saved.head):
            self.position = replace(self.position, offset=saved.start, start=saved.start)
        return has_its_head

    def _is_worth_a_replay(self, position: Position, sees_a_sign: Callable[[], bool]) -> bool:
        """Looks at the first batch of a stream that was opened afresh, and then perhaps at that of its first pass."""
        source, first = self.source, position.earlier[0]
        if first.head is not None and (self._starts_with(first.head) or self._has_met_the_ids):
            source.is_live = False
            return True
        # To take a trial back would also empty a client's buffer.
        if source.is_live or self._undo.reaches_a_channel:
            return False
        if first.head is None or not (source.remembers_in_workers or sees_a_sign()):
            return first.head is None
        self._take_back(Position())
        has_repeated = self._open_earlier(first) or self._has_met_the_ids
        self._reopen(position)
        return has_repeated

    def _open_afresh(self, saved: Position) -> None:
        """Keeps the first items of such an opening, if the last trial was one."""
        if self._items is None or self._has_replayed:
            self._reopen(saved)

    def _reopen(self, saved: Position, *, replays: bool = False, loads_state: bool = False) -> None:
        """Goes to the start of a position's pass. It may replay the earlier passes, or load the state after them."""
        self._take_back(saved.at_its_start())
        self._has_replayed = bool(replays and saved.earlier and self._may_depend_on(saved.earlier))
        if self._has_replayed:
            if self._replay(saved.earlier):
                self.source.set_epoch(saved.epoch)
            else:
                saved = replace(saved, earlier=())
        self._move(replace(saved.at_its_start(), format_2=saved.format_2))
        at_start = saved.at_start or {"state": None, "generators": {}}
        if loads_state and at_start["state"] is not None:
            self._carry_over(at_start["state"])
        self._held.restore(at_start["generators"])

    def _carry_over(self, state: Any) -> None:
        """Loads a state from the end of a pass. What outlives a pass must arrive, and its position must not."""
        try:
            (keeper := self.source.keeper).load_state_dict(copy.deepcopy(state))
            # A loader hands its state to the next iterator. Workers that stay would read on from it, and lose samples.
            if self.source.parts.get("loader", self) is keeper and not self.source.remembers_in_workers:
                iter(keeper)
        except Exception:  # The data has changed, so it starts afresh.
            self._undo()
        self.source.forget_state()
        self._may_be_empty = True

    def _catch_up(self) -> None:
        """Replays the earlier passes of a stream that is back at its first one after a restart."""
        begun = self.position
        self._begin_trials()
        if self._is_worth_a_replay(begun, self._undo.sees_a_memory):
            self._reopen(begun, replays=True)
        if self._has_met_the_ids and not self.position.earlier:  # No earlier pass has come out exactly as before.
            self._goes_by_ids = True
            self._reopen(begun, replays=True)

    def _may_depend_on(self, passes: tuple[EarlierPass, ...]) -> bool:
        """Whether the next pass may need these before it. It does not if the last of them came out the same alone."""
        if not self.source.may_remember or self.source.is_live:
            return False
        if len(passes) == 1 or passes[-1].head is None or self.source.is_iterator:
            return True
        is_same = self._open_earlier(passes[-1])
        self._take_back(Position())
        return not is_same

    def _replay(self, passes: tuple[EarlierPass, ...]) -> bool:
        """Reads earlier passes again, for as long as they come out the same. Of most streams it reads the heads."""
        reads_all = self._is_order or self.source.is_iterator or self._goes_on_where_it_was(passes[0])
        for earlier in passes:
            begins_as_before = self._open_earlier(earlier)
            if self._notices_renewed_iterators():
                self._take_back(Position())
                return not self._may_depend_on(passes) or self._replay(passes)
            if not begins_as_before:
                if self.source.is_iterator and not (self._has_met_the_ids or self._undo.sees_a_change()):
                    # No undo can rewind it, so its batch is kept for the run.
                    self.source.is_live = self.source.is_one_shot = True
                self._take_back(Position())
                return False
            self._skip(earlier.items + earlier.has_ended if reads_all else 1)
        return True

    def _goes_on_where_it_was(self, first: EarlierPass) -> bool:
        """Whether a pass begins in another way if more was read of the one before, as with a pointer into a file."""
        next_heads = []
        for count in (1, 2) if first.head is not None else ():
            if self._open_earlier(first):
                self._skip(count)
                self._open_earlier(first)
                next_heads.append(self._checksum(self._ahead, 0))
            self._take_back(Position())
        return len(next_heads) == 2 and not self._agree(*next_heads)

    def _open_earlier(self, earlier: EarlierPass) -> bool:
        """Tells whether the pass begins as it did."""
        self._move(Position(earlier.epoch, earlier.passes, format_2=earlier.format_2))
        self._held.restore(earlier.generators or {})
        with suppress(Exception):  # That epoch's files may be gone, or a hook that it relies on may not have run.
            self.source.set_epoch(earlier.epoch)
            self.peek(1)
            return self._starts_with(earlier.head)
        return False
