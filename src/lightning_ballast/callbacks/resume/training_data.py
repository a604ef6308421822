"""All training loaders of a run. It puts them at a checkpoint's position, and acts if one cannot prove to be there."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_ballast import log
from lightning_ballast.callbacks.resume.bookmark import pack, unpack
from lightning_ballast.callbacks.resume.checksums import checksum_of_indices
from lightning_ballast.callbacks.resume.feed import Feed, Setting, length_of
from lightning_ballast.callbacks.resume.indexed import IndexedFeed, is_indexed
from lightning_ballast.callbacks.resume.late_checks import CountCheck, LateCheck, RestartCheck, StepCheck, Surplus
from lightning_ballast.callbacks.resume.running_samples import Samples, batch_of_a_stream
from lightning_ballast.callbacks.resume.sharded.feed import ShardFeed, joined, reads_shards
from lightning_ballast.callbacks.resume.streams import StreamFeed
from lightning_ballast.core import Host, Loaders, Progress
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import CheckpointError, ConfigurationError

_STATE = "The state of a training loader"
_MISMATCH = (
    "does not give the batches that it gave before the resume. It may shuffle or augment by the clock, adapt to the "
    "model or the step, or have other data."
)
_CURE = (
    "Give every shuffle and augmentation a fixed seed, or let it draw from torch's, numpy's or Python's global "
    "generator. Keep the files in one order, and a stream's `in_order` on. If the difference is harmless, "
    "`ExactResume(strict=False)` keeps a position in map-style data, and takes a loader's own state."
)
_EXACT_BUT = {
    "past its state": (
        "was read forward, because its own state does not lead to the same batches. That state may omit a shuffle "
        "buffer or random numbers. `ExactResume(strict=False)` takes it regardless, which is quick."
    ),
    "same ids": (
        "goes on with the same samples, as their labels, tokens or text show. Other values in them differ each time "
        "that they are read, as time stamps or unseeded noise do."
    ),
}
_NOT_STRICT = {
    "trusted state": (
        "goes on from its own state, which is not known to lead to the same batches. The samples in a shuffle buffer "
        "are lost for this epoch, and the random numbers may differ. `strict=True` reads it forward instead."
    ),
    "other samples": "now gives other samples at the same places, so samples may be repeated and lost in this epoch.",
}


class TrainingData:
    """A resume calls `make_loaders_as_before`, `expect` and `open`, in this order."""

    def __init__(self, host: Host, loaders: Loaders, setting: Setting, *, strict: bool) -> None:
        self._host, self._loaders, self._setting, self._strict = host, loaders, setting, strict
        self.feeds: list[Feed] = []
        self._former: list[Feed] = []
        self._changes: dict[int, str] = {}
        """By the loader's number, what has changed since the save."""
        self._lost: set[int] = set()
        """The loaders whose position is not worth seeking."""
        self._resumed_at = 0
        self._must_rewind = self._has_trials = self._has_compared_ranks = self._has_warned_of_length = False
        self._late_checks: list[LateCheck] = []

    def make_feed(self, given: Any, prepared: Any, number: int) -> Feed:
        """A loader comes as the user gave it, and as the loop would read it. After a reload, number 0 comes again."""
        if number == 0:
            self._former, self.feeds = self.feeds, []
        setting = self._setting
        if is_indexed(given):
            feed: Feed = IndexedFeed(given, prepared, number, setting)
        elif reads_shards(prepared, setting):
            feed = ShardFeed(prepared, number, setting, self._host.group)
        else:
            feed = StreamFeed(prepared, number, setting)
        if self._former:
            feed.succeed(before := self._former.pop(0))
            before.close()
        self.feeds.append(feed)
        return feed

    def close(self) -> None:
        for feed in (*self._former, *self.feeds):
            feed.close()

    def mark(self, progress: Progress) -> Callable[[], dict[str, Any]]:
        """Notes where the loaders stand, at no cost. The result exports that."""
        # Lightning drops a batch that it has fetched beyond an epoch's end.
        is_ahead = self._loaders.has_prefetched and progress.is_inside_epoch and not progress.is_last_batch
        places = [(feed, feed.place_before if is_ahead else feed.place) for feed in self.feeds]
        making = self._loaders.making

        def export() -> dict[str, Any]:
            positions = {"feeds": [feed.export(place) for feed, place in places], "making": making}
            return {"loaders": [feed.describe() for feed, _ in places], "positions": pack(positions, _STATE)}

        return export

    def running_samples(self) -> list[Samples]:
        """What each loader has given to the running batch. One that has come to its end has given nothing."""
        is_ahead = self._loaders.has_prefetched
        places = [None if feed.has_ended and not is_ahead else feed.latest[0 if is_ahead else 1] for feed in self.feeds]
        return [Samples(number, place) for number, place in enumerate(places)]

    @property
    def can_pass_over(self) -> bool:
        """A stream has no other way to its next batch, and a loop that reads ahead would fetch another step's."""
        return all(isinstance(feed, IndexedFeed) for feed in self.feeds) and not self._loaders.has_prefetched

    def can_load(self, batches: int) -> bool:
        return all(feed.can_load(batches) for feed in self.feeds if isinstance(feed, IndexedFeed))

    def pass_over(self) -> None:
        for feed in self.feeds:
            if isinstance(feed, IndexedFeed):
                feed.pass_over()

    def failed_read(self) -> str:
        """What was being read when an exception came, if it came from a loader."""
        for number, feed in enumerate(self.feeds):
            if feed.has_failed and isinstance(feed, StreamFeed):
                at = feed.cursor.position
                return f"while reading {batch_of_a_stream(number, at.offset, at.passes)}"
            if feed.has_failed:
                return f"while reading training loader {number}"
        return ""

    def make_loaders_as_before(self, progress: Progress, ranks: list[dict[str, Any]]) -> None:
        """`train_dataloader` may depend on the epoch and on the random numbers with which it was called."""
        own, loaders = self._own(ranks) or ranks[0], self._loaders
        self._setting.saved = own["loaders"]
        for feed, described in zip(self.feeds, own["loaders"], strict=False):  # The module may have asked for them.
            if isinstance(feed, IndexedFeed):
                feed.shuffle_as_in(described)
        if not progress.is_inside_epoch and loaders.are_due_for_a_reload(progress.epoch - progress.loaders_made_in):
            return
        epoch, random_state = unpack(own["positions"])["making"]
        may_differ = epoch != loaders.making[0] or random_state is not None
        may_differ |= any(isinstance(feed, IndexedFeed) and feed.has_two_orders for feed in self.feeds)
        if any(self._host.group.gather_objects(may_differ or not self.feeds)):
            loaders.make(epoch, random_state)

    def expect(self, progress: Progress, ranks: list[dict[str, Any]] | None) -> Progress:
        """Takes a checkpoint's positions, and returns the progress in this run's batches. It needs no other rank."""
        self._has_trials = True
        if ranks is None:
            return self._guess(progress)
        saved = (own := self._own(ranks)) or ranks[0]
        is_at_stake = progress.is_inside_epoch and progress.batches > 0 and not progress.is_last_batch
        self._resumed_at = progress.batches
        if len(saved["loaders"]) != len(self.feeds):
            change = f"it had {len(saved['loaders'])} training loaders, and now has {len(self.feeds)}"
            for number, feed in enumerate(self.feeds):
                feed.guess_position(progress.epoch, 0)
                if is_at_stake:
                    self._give_up(number, change)
            return progress if is_at_stake else self._at_batch(progress, 0)
        before = [_before_its_hooks(had, feed) for had, feed in zip(saved["loaders"], self.feeds, strict=True)]
        for number, place in enumerate(unpack(saved["positions"])["feeds"]):
            feed, described = self.feeds[number], before[number]
            if isinstance(feed, ShardFeed):  # Any of the former ranks may have had some of this one's shards.
                place = joined([unpack(rank["positions"])["feeds"][number] for rank in ranks])
            is_own = feed.is_shared_out or (own is not None and described["shares"] == self._setting.shares)
            feed.expect(place if is_own else _borrowed(place))
            change = feed.change_since(described)
            if not is_at_stake:
                if (change or not is_own) and not feed.answers_for_its_layout():
                    feed.guess_position(progress.epoch, 0)
                elif not progress.is_inside_epoch or progress.is_last_batch:
                    feed.cursor.finish()
            elif not feed.translate(described):
                self._give_up(number, f"for training loader {number}, {change}")
            elif cause := feed.why_no_check_can_tell(described, is_own=own is not None):
                self._changes[number] = f"for training loader {number}, {cause}"
                self._lost.add(number)
            elif change:
                self._changes[number] = f"for training loader {number}, {change}"
            elif not is_own and (place["latest"] or {}).get("state") is not None:
                self._lost.add(number)  # One rank alone has saved, so this rank's state is missing.
        if self._lost or [_layout(had) for had in before] == [_layout(f.describe()) for f in self.feeds]:
            return progress
        longest = max(self.feeds, key=lambda feed: length_of(feed) or math.inf)
        total = progress.total_batches * self._setting.accumulation // saved["loaders"][0]["accumulation"]
        return self._at_batch(replace(progress, total_batches=total), longest.batches_done() if is_at_stake else 0)

    def open(self, epoch: int, *, resumes: bool) -> None:
        """Call it on all ranks, after the hooks of the epoch's start."""
        if resumes:
            self._resume(epoch)
        else:
            self._late_checks = []
            for feed in self.feeds:
                feed.begin_epoch(epoch)
            self._compare_ranks()
        if self._has_trials:
            self._end_trials()
        self._loaders.start_reading([feed.place.position.passes > 0 for feed in self.feeds])

    def before_batch(self, progress: Progress) -> Progress:
        """Makes the checks that are due, and corrects the epoch's count of batches if the data has started again."""
        batches = progress.batches
        if self._must_rewind:
            self._must_rewind, batches = False, 0
            self._loaders.set_batches_done(0)
        for check in [] if progress.is_last_batch else list(self._late_checks):
            if check in self._late_checks and check.is_due(batches):
                batches = self._decide(check, progress.epoch, batches)
        return progress if batches == progress.batches else replace(progress, batches=batches, is_last_batch=False)

    def end_epoch(self, progress: Progress) -> None:
        length = self._host.epoch_length
        is_short = progress.is_last_batch and progress.batches < length < math.inf and not self._has_warned_of_length
        # `StochasticWeightAveraging` counts one batch more, so that its last epoch accumulates to the end.
        is_short &= not self._loaders.accumulation == length == progress.batches + 1
        if is_short and any(feed.has_ended or length_of(feed) == progress.batches for feed in self.feeds):
            self._has_warned_of_length = True
            log.warning(
                f"The training data has ended after {progress.batches} batches, but Lightning expects {length} in an "
                "epoch, from the loader's first length or `limit_train_batches`. So it leaves out the validation that "
                "is due at that end. Give the true length, or set `val_check_interval` to a number of batches and "
                "`check_val_every_n_epoch=None`."
            )
        for feed in self.feeds:
            feed.is_open = False

    def _own(self, ranks: list[dict[str, Any]]) -> dict[str, Any] | None:
        return next((rank for rank in ranks if rank["share"] == self._setting.share), None)

    def _guess(self, progress: Progress) -> Progress:
        progress = self._at_batch(progress, progress.batches - progress.batches % self._setting.accumulation)
        for feed in self.feeds:
            if isinstance(feed, StreamFeed):
                feed.adopt_state(self._loaders.loaded_states)
            feed.guess_position(progress.epoch, progress.batches)
        return progress

    def _at_batch(self, progress: Progress, batches: int) -> Progress:
        if not progress.is_inside_epoch:
            return progress
        length = self._host.epoch_length
        is_last = progress.is_last_batch or batches >= length
        if is_last:
            batches = int(length) if length < math.inf else max(batches, progress.batches)
        return replace(progress, batches=batches, is_last_batch=is_last)

    def _give_up(self, number: int, change: str) -> None:
        if self._strict:
            raise CheckpointError(
                f"The position in {self._host.resumed_from} does not fit this run: {change}. Go back to that set-up, "
                "or pass `ExactResume(strict=False)`, which starts this epoch's data again."
            )
        self._changes[number] = change
        self._lost.add(number)

    def _resume(self, epoch: int) -> None:
        group, feeds = self._host.group, list(enumerate(self.feeds))
        # The save may have come between a restart of the data and the reset of the count.
        self._must_rewind = self._resumed_at > 0 and all(feed.place.position.is_at_start for _, feed in feeds)
        with group.failing_together():
            ways = [None if n in self._lost else feed.resume(trusts_state=not self._strict) for n, feed in feeds]
            for number, change in list(self._changes.items()):
                if ways[number] is None and number not in self._lost:
                    self._give_up(number, change)
        everywhere = group.gather_objects([(ways[n], feed.place.position.start > 0) for n, feed in feeds])
        failed = []
        for number, feed in feeds:
            found, has_jumped = zip(*(each[number] for each in everywhere), strict=True)
            if None in found or not self._can_be_checked(feed, set(found), has_jumped=all(has_jumped)):
                failed.append(number)
                continue
            for way in sorted(_EXACT_BUT.keys() & set(found)):
                log.info(f"Training loader {number} {_EXACT_BUT[way]}")
            for way in sorted(_NOT_STRICT.keys() & set(found)):
                log.warning(f"Training loader {number} {_NOT_STRICT[way]}")
        if failed:
            self._restart(epoch, failed)

    def _end_trials(self) -> None:
        """What a check has read from a source that never gave an item twice is trained on, since it may be live."""
        self._has_trials, length = False, self._host.epoch_length
        with self._host.group.failing_together():
            own = [len(feed.cursor.unseen()) for feed in self.feeds]
        everywhere = self._host.group.gather_objects(own)
        for number, feed in enumerate(self.feeds):
            feed.cursor.end_trials(unseen := min(each[number] for each in everywhere))
            if more := unseen and feed.batches_more(unseen):
                log.info(f"Training loader {number} begins with {more} more batches, which a check has read from it.")
            if more and length_of(feed) == length:
                self._late_checks.append(Surplus(feed, int(length), more))

    def _can_be_checked(self, feed: Feed, ways: set[str], *, has_jumped: bool) -> bool:
        """Plans the check that a position still needs, if the rest of the epoch has room for it."""
        group, length = self._host.group, self._host.epoch_length
        if "by the next step" in ways and isinstance(feed, IndexedFeed):
            due_at = feed.batches_done() + self._setting.accumulation
            self._late_checks.append(StepCheck(feed, group, due_at))
            return due_at < length < math.inf
        if has_jumped and length_of(feed) == length:
            self._late_checks.append(CountCheck(feed, group, int(length), is_strict=self._strict))
        elif "by count" in ways:
            if self._strict:
                return False
            log.warning(f"Training loader {self.feeds.index(feed)} {_NOT_STRICT['trusted state']}")
        return True

    def _decide(self, check: LateCheck, epoch: int, batches: int) -> int:
        """Acts on a check's finding, and returns the epoch's count of batches."""
        finding, number = check.decide(batches), self.feeds.index(check.feed)
        if finding.is_final:
            self._late_checks.remove(check)
        self._loaders.set_batches_done(finding.batches)
        if finding.must_restart:
            self._late_checks = []
            for feed in self.feeds:
                feed.begin_epoch(epoch)
            self._loaders.start_reading([False] * len(self.feeds))
            if not isinstance(check, RestartCheck):
                self._check_the_restart(batches)
        if finding.must_restart or finding.has_restarted:
            self._report(number)
        return finding.batches

    def _restart(self, epoch: int, failed: list[int]) -> None:
        """A short loader that has been through its samples in this epoch starts again alone, and loses none."""
        rewinds = any(self.feeds[number].place.position.passes == 0 or number in self._lost for number in failed)
        self._must_rewind |= any(self._host.group.gather_objects(rewinds))
        for number, feed in enumerate(self.feeds):
            if number in self._lost:
                feed.guess_position(epoch, 0)
            if number in failed or self._must_rewind:
                feed.restart()
            if self._must_rewind and feed.place.position.passes:
                feed.begin_epoch(epoch)
        restarted = self.feeds if self._must_rewind else [self.feeds[number] for number in failed]
        self._late_checks = [check for check in self._late_checks if check.feed not in restarted]
        if self._must_rewind:
            self._check_the_restart(self._resumed_at)
        self._report(failed[0])

    def _check_the_restart(self, batches_before: int) -> None:
        length = self._host.epoch_length
        for feed in self.feeds:
            if feed.cursor.source.may_skip and (length_of(feed) or 0) >= length:
                self._late_checks.append(RestartCheck(feed, int(length), batches_before))

    def _report(self, number: int) -> None:
        if change := self._changes.get(number):
            cause, cure = f"The saved position does not fit this run: {change}.", ""
        else:
            cause, cure = f"Training loader {number} ({type(self.feeds[number].origin).__name__}) {_MISMATCH}", _CURE
        message = (
            f"{cause} So that no sample is lost, this epoch's data has started again, and some are repeated. {cure}"
        )
        report_incident(self._host, "data_restarted", message.strip(), step=self._host.step, count=1, loader=number)

    def _compare_ranks(self) -> None:
        """One order can be shared out only if all ranks draw the same. Once in a run, this checks that they do."""
        has_compared, self._has_compared_ranks = self._has_compared_ranks, True
        for number, feed in enumerate(self.feeds if self._setting.shares > 1 and not has_compared else ()):
            if not isinstance(feed, IndexedFeed) or not feed.is_shared_out or feed.order.is_torchs:
                continue
            first = checksum_of_indices(feed.cursor.peek(feed.items_in_a_batch), 0)
            if len(set(self._host.group.gather_objects(first))) == 1:
                continue
            message = (
                f"The {type(feed.origin).__name__} of training loader {number} gives each rank another order. If it "
                "picks each rank's share by itself, sharing it out again would leave most samples untrained, so pass "
                "`Trainer(use_distributed_sampler=False)`. Otherwise give it the same seed on all ranks."
            )
            if not feed.is_shared_by_the_loop:
                raise ConfigurationError(message)
            log.warning(message)


def _borrowed(place: dict[str, Any]) -> dict[str, Any]:
    """Another rank's place, less all that is true only there."""
    at = place["position"]
    recent, latest = (each and each | {"generators": {}, "random": None} for each in (at["recent"], place["latest"]))
    return {"position": at | {"head": None, "at_start": None, "earlier": (), "recent": recent}, "latest": latest} | {
        key: place[key] for key in place.keys() & {"witnesses", "slack"}
    }


def _before_its_hooks(saved: dict[str, Any], feed: Feed) -> dict[str, Any]:
    """A size that hooks had changed is no change of the set-up: they will run again, and the position is checked."""
    own = feed.describe()
    return saved | {key: size for key, size in saved.get("as_made", {}).items() if own.get(key) == size}


def _layout(described: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(described.get(key) for key in ("shares", "accumulation", "step_size", "samples", "batch_size"))
