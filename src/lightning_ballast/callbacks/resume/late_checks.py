"""Checks of a position that only the batches after it can settle. All ranks make each of them together."""

from typing import NamedTuple

from lightning_ballast.callbacks.resume.feed import Feed
from lightning_ballast.callbacks.resume.indexed import IndexedFeed
from lightning_ballast.callbacks.resume.witnesses import Repeats
from lightning_ballast.strategy import Group

_LAST_BATCHES = 4
"""So near an epoch's end, the data is asked how much it has left."""
_SHARE_OF_DUPLICATES = 1 / 16
"""So many of the samples that are left may be the same as earlier ones, because the data holds them twice."""


class Finding(NamedTuple):
    """What a check has found."""

    batches: int
    """The epoch's count of batches from here on."""
    must_restart: bool = False
    has_restarted: bool = False
    """Whether the data turns out to have begun its pass again by itself."""
    is_final: bool = True


class CountCheck:
    """For data that has gone to its position by itself, or by a state from other ranks, workers or batches.

    No sample is lost if it has as many left as its length says, and if those are not the ones that it has given before.
    """

    def __init__(self, feed: Feed, group: Group, length: int, *, is_strict: bool) -> None:
        self.feed, self._group, self._length, self._is_strict = feed, group, length, is_strict
        everywhere = group.gather_objects((feed.witnesses.up_to(feed.place.position.offset), feed.slack))
        witnesses = list({each for own, _ in everywhere for each in own})
        self._slack = max(slack for _, slack in everywhere)
        # In a wrong order, a witness is as likely to come again as any sample is to lie in the rest of the epoch.
        rest = 1 - min(group.gather_objects(feed.batches_done())) / length
        self._most_repeats = max(1, len(witnesses) * rest * _SHARE_OF_DUPLICATES)
        self._skipped = max(group.gather_objects(feed.place.position.start // feed.items_in_a_batch))
        feed.repeats = Repeats(witnesses, int(feed.repeats))

    def is_due(self, batches: int) -> bool:
        return batches >= self._length - self._slack - _LAST_BATCHES or not self.feed.look_ahead(1)

    def decide(self, batches: int) -> Finding:
        due = self._length - batches
        most = min(due, self._slack + _LAST_BATCHES) + _LAST_BATCHES + 1
        own = self.feed.look_ahead(most), int(self.feed.repeats)
        lefts, repeats = zip(*self._group.gather_objects(own), strict=True)
        left, skipped, self.feed.repeats = min(lefts), self._skipped, Repeats([])
        if left == most and skipped:  # Its end is not in sight, so it has skipped nothing. That is checked in turn.
            self._skipped = 0
            return Finding(max(batches - skipped, 0), has_restarted=True, is_final=False)
        has_restarted = 0 < skipped <= left - due
        has_lost_samples = left < due - self._slack or (sum(repeats) > self._most_repeats and not has_restarted)
        if has_lost_samples and self._is_strict:
            return Finding(0, must_restart=True)
        return Finding(max(self._length - left, 0) if left else batches, has_restarted=has_restarted)


class RestartCheck:
    """For data that was told to start again. If it skips by the step, it has skipped once more, and so ends early.

    The steps up to that end bring it to the start of a pass, so a second try then gives it whole.
    """

    def __init__(self, feed: Feed, length: int, skipped: int) -> None:
        self.feed, self._length = feed, length
        # Each worker may drop a short batch that the length counts.
        self._least_missing = max(skipped / 2, getattr(feed.loader, "num_workers", 0) + 1)

    def is_due(self, batches: int) -> bool:
        return self._length - batches >= self._least_missing and not self.feed.look_ahead(1)

    def decide(self, batches: int) -> Finding:
        return Finding(0, must_restart=True)


class Surplus:
    """For a pass that begins with batches which a check has read. They must not push its last ones out of the epoch."""

    def __init__(self, feed: Feed, length: int, surplus: int) -> None:
        self.feed, self._length, self._surplus = feed, length, surplus

    def is_due(self, batches: int) -> bool:
        is_between_steps = batches % self.feed.setting.accumulation == 0
        return (batches >= self._surplus and is_between_steps) or batches >= self._length - 1

    def decide(self, batches: int) -> Finding:
        self._surplus -= (uncounted := min(self._surplus, batches))
        return Finding(batches - uncounted, is_final=not self._surplus)


class StepCheck:
    """For map-style samples that have kept their ids, but not all else. They may follow a curriculum by step."""

    def __init__(self, feed: IndexedFeed, group: Group, due_at: int) -> None:
        self.feed, self._group, self._due_at = feed, group, due_at

    def is_due(self, batches: int) -> bool:
        return batches >= self._due_at

    def decide(self, batches: int) -> Finding:
        is_right = all(self._group.gather_objects(self.feed.has_followed_the_step()))
        return Finding(batches) if is_right else Finding(0, must_restart=True)


LateCheck = CountCheck | RestartCheck | StepCheck | Surplus
