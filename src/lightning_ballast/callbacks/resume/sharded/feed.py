"""A `ShardedStream` as training data, from any position on and on any number of ranks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast, get_args

from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.callbacks.resume.feed import Feed, Place, Setting, difference, iterates_as_torchs
from lightning_ballast.callbacks.resume.seeking import SeekingCursor, Way
from lightning_ballast.callbacks.resume.sharded.collation import Collation, as_it_is
from lightning_ballast.callbacks.resume.sharded.ending import LongestShard
from lightning_ballast.callbacks.resume.sharded.rounds import OwnShards, Start
from lightning_ballast.callbacks.resume.sharded.shard import Mark
from lightning_ballast.callbacks.resume.sharded.stream import ShardedStream, holds_a_sharded_stream
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy import Group

_BATCHES_BETWEEN_COUNTS = 256
"""The ranks count the repeated samples so often, since the run may well end before its epoch does."""
_MANY_REPEATS = 0.05


class ShardFeed(Feed):
    """With S shards, sample p of a pass is sample p // S of shard p % S, and each step takes the next global batch.

    Of W ranks, rank r has the shards that leave r when divided by W, and so every W-th sample. A shard that ends starts
    again, until the longest has ended. Each has a cursor of its own, so the feed's only counts the passes.
    """

    is_shared_out = True

    def __init__(self, loader: Any, number: int, setting: Setting, group: Group) -> None:
        super().__init__(loader, number, setting)
        self._batcher = loader if isinstance(loader, DataLoader) else DataLoader(loader, None, collate_fn=as_it_is)
        self._stream = cast("ShardedStream", self._batcher.dataset)
        _check_ranks(self._stream, setting)
        self.origin, self._group = self._stream, group
        self._numbers = range(setting.share, self._stream.shards, setting.shares)
        self._shards = OwnShards(self._batcher, self._numbers, setting.show_progress)
        self._collation = Collation(self._batcher)
        self._has_opened_shards = self._has_compared_shards = self._has_warned = False
        self.cursor = SeekingCursor(self._source(lambda _: (), may_remember=False, may_skip=False))

    @property
    def _batch_size(self) -> int:
        return getattr(self._batcher.batch_sampler, "batch_size", 1)

    @property
    def _step_size(self) -> int:
        return self._batch_size * self.setting.shares * self.setting.accumulation

    @override
    def __len__(self) -> int:
        raise TypeError("A ShardedStream has no length.")

    @override
    def describe(self) -> dict[str, Any]:
        return {
            "kind": "a ShardedStream",
            "shards": self._stream.shards,
            "shuffle": self._stream.shuffle,
            "batch_size": self._batch_size,
            "step_size": self._step_size,
            "shares": self.setting.shares,
            "accumulation": self.setting.accumulation,
        }

    @override
    def change_since(self, saved: dict[str, Any]) -> str:
        return difference(saved, self.describe(), kind="data", shards="number of shards", shuffle="shuffle buffer")

    @override
    def translate(self, saved: dict[str, Any]) -> bool:
        if self.change_since(saved):
            return False
        own, (samples, marks) = self.describe(), self.place.shards
        if saved["step_size"] != own["step_size"]:
            log.warning(
                f"The global batch has changed from {saved['step_size']} to {own['step_size']}. The epoch goes on with "
                "the samples that are left, but the result will differ from that of the unchanged run."
            )
        if any(saved[key] != own[key] for key in ("shares", "batch_size", "accumulation")):
            batches = math.ceil(samples / self._step_size) * self.setting.accumulation
            self._expect(replace(self.place.position, offset=batches), None)
            # After another global batch, a few samples may have to come again for the ranks to have equal shares.
            self.place = self.place._replace(shards=(samples - samples % self.setting.shares, marks))
        return True

    @override
    def batches_done(self) -> int:
        return self.place.position.offset

    @override
    def guess_position(self, epoch: int, batches: int) -> None:
        self.place = Place(Position(epoch))
        self._expect(self.place.position, None)

    @override
    def export(self, place: Place) -> dict[str, Any]:
        samples, marks = place.shards
        exported = {number: mark.export() for number, mark in zip(self._numbers, marks, strict=False) if mark}
        return super().export(place) | {"samples": samples, "marks": exported}

    @override
    def expect(self, saved: dict[str, Any]) -> None:
        marks = [saved["marks"].get(number) for number in self._numbers]
        self.place = Place(Position(), shards=(saved["samples"], tuple(each and Mark.load(each) for each in marks)))
        self._expect(Position.load(saved["position"]), None)

    @override
    def resume(self, *, trusts_state: bool) -> Way | None:
        """Tells the least exact way that any shard has taken."""
        self.is_open = True
        ways = self._open_shards(trusts_state=trusts_state)
        return None if None in ways else max(ways, key=get_args(Way).index)

    @override
    def close(self) -> None:
        super().close()
        self._shards.close()

    @override
    def _drop_batches(self) -> None:
        super()._drop_batches()
        self._has_opened_shards = False
        self._shards.close(keeps_workers=True)

    @override
    def _samples_in(self, batch: Any, place: Place) -> Iterator[Any]:
        return iter(())

    @override
    def _read(self) -> Iterator[tuple[Any, Place]]:
        if not self._has_opened_shards:
            with self._group.failing_together():
                self._open_shards(trusts_state=False)
        if not self._has_compared_shards:
            self._compare_shards()
        places: list[Place] = []
        for batch in self._collation.batches(self._requests(places)):
            yield batch, places.pop()
        self._shards.close(keeps_workers=True)

    def _open_shards(self, *, trusts_state: bool) -> list[Way | None]:
        at, (samples, marks) = self.place.position, self.place.shards
        row, rest = divmod(samples, self._stream.shards)
        start = Start(row, dict(zip(self._numbers, marks, strict=False)), trusts_state)
        ways = self._shards.open(self._seed(at, "shards"), at.epoch, start)
        if None not in ways:
            self._shards.take(rest // self.setting.shares)
        self._has_opened_shards = True
        return ways

    def _compare_shards(self) -> None:
        """It only warns, since a checksum may see no more of some samples than a label that they have in common."""
        self._has_compared_shards, shards = True, self._stream.shards
        own = {int(self._shards.beginnings.get(number, 0)) for number in self._numbers}  # One may have just ended.
        first, *others = set().union(*self._group.gather_objects(own))
        if shards > 1 and first and not others:
            log.warning(
                f"All {shards} shards of training loader {self._number} seem to give the same samples, so each would "
                f"come {shards} times in a row. `make(shard, shards)` must pick its part of the data by `shard`. "
                "Random numbers do not tell the shards apart, since all get the same up to their first sample."
            )

    def _requests(self, places: list[Place]) -> Iterator[tuple[list[Any], int]]:
        """Gives each batch's samples and the seed of their collation, and adds the place after it to `places`."""
        at, (done, _), longest = self.place.position, self.place.shards, LongestShard(self._group)
        share, shares = self.setting.share, self.setting.shares
        while (size := self._next_size(done, longest)) > 0:
            samples, seed = self._shards.take(size), self._seed(at, "collation", done + share)
            at, done = replace(at, offset=at.offset + 1), done + size * shares
            places.append(Place(at, shards=(done, tuple(self._shards.marks))))
            if at.offset % _BATCHES_BETWEEN_COUNTS == 0 and not self._has_warned:
                self._tell_of_repeats(done, has_ended=False)
            yield samples, seed
        self._tell_of_repeats(done, has_ended=True)

    def _next_size(self, done: int, longest: LongestShard) -> int:
        """That of this rank's next batch, which is the same on all ranks."""
        size, shares, shards = self._batch_size, self.setting.shares, self._stream.shards
        wanted = math.ceil((done + size * shares) / shards)
        end = longest.up_to(wanted, *self._shards.longest(wanted)) * shards
        if not self._batcher.drop_last:
            return min(size, (end - done) // shares)
        # To drop a short batch would lose other samples on other ranks, so the last step is filled up instead.
        return size * (done < math.ceil(end / self._step_size) * self._step_size)

    def _tell_of_repeats(self, done: int, *, has_ended: bool) -> None:
        lengths = {key: each for own in self._group.gather_objects(self._shards.lengths) for key, each in own.items()}
        shards = self._stream.shards
        repeats = sum(max(len(range(number, done, shards)) - length, 0) for number, length in lengths.items())
        if not repeats:
            return
        shortest = min(lengths, key=lengths.__getitem__)
        message = (
            f"Of this epoch's {done} samples from training loader {self._number}, {repeats} were repeats, since a "
            f"shard that ends starts again until the longest has ended. Shard {shortest} is the shortest, with "
            f"{lengths[shortest]}."
        )
        if repeats > _MANY_REPEATS * done and not self._has_warned:
            self._has_warned = True
            log.warning(f"{message} Split the data more evenly, unless you mean to train on those samples more often.")
        elif has_ended:
            log.info(message)


def reads_shards(loader: Any, setting: Setting) -> bool:
    """Whether a `ShardFeed` can stand in for a loader. It refuses any other use of the stream on several ranks."""
    if isinstance(loader.dataset if iterates_as_torchs(loader) else loader, ShardedStream):
        return True
    if setting.shares > 1 and holds_a_sharded_stream(loader):
        raise ConfigurationError(
            "On several ranks, a ShardedStream must itself be the dataset of a stock DataLoader, or the ranks could "
            "not end their epoch together. Do the wrapper's work inside `make` or `collate_fn`."
        )
    return False


def joined(places: list[dict[str, Any]]) -> dict[str, Any]:
    """One place with the marks that all ranks have saved. The shards of a rank that is missing are read forward."""
    samples = places[0].get("samples", 0)
    alike = [place["marks"] for place in places if place.get("samples") == samples]
    return places[0] | {"samples": samples, "marks": {key: mark for marks in alike for key, mark in marks.items()}}


def _check_ranks(stream: ShardedStream, setting: Setting) -> None:
    if stream.shards % setting.shares:
        fitting = [str(ranks) for ranks in range(1, stream.shards + 1) if stream.shards % ranks == 0]
        raise ConfigurationError(
            f"A ShardedStream of {stream.shards} shards cannot be shared out among {setting.shares} data-parallel "
            f"ranks. Use a number of ranks that divides it ({', '.join(fitting)}), or start a new run with "
            f"`shards={math.lcm(stream.shards, setting.shares)}`."
        )
    if stream.share not in (None, (setting.share, setting.shares)):
        raise ConfigurationError(
            f"This ShardedStream has `share={stream.share}`, but the run gives this rank the share "
            f"{(setting.share, setting.shares)}. Leave `share` out, since ExactResume knows it."
        )
