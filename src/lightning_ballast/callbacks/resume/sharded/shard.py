"""One shard of a `ShardedStream`: its samples in an order that no rank or worker has a part in."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, NamedTuple

import fsspec.asyn
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torchs_worker

from lightning_ballast.callbacks.resume.cursor import Position, Snapshot, Source, exported
from lightning_ballast.callbacks.resume.feed import has_state, tell_epoch
from lightning_ballast.callbacks.resume.seeking import SeekingCursor, Way
from lightning_ballast.core.generators import derive, putting_generators_back, seed_host
from lightning_ballast.core.held_generators import HeldGenerators
from lightning_ballast.errors import BallastError, ConfigurationError, add_note

CHUNK = 16
"""So many samples are read at a time. Saved positions and seeds count in chunks, so this is part of the format."""


@dataclass
class Reading:
    """What the shards of one pass have in common."""

    make: Callable[[int, int], Iterable[Any]]
    shards: int
    shuffle: int
    seed: int
    epoch: int | None = None
    is_quiet: bool = True
    show_progress: Callable[[], None] = lambda: None
    outer_generators: list[Any] = field(default_factory=list)
    """Those that exist outside `make`, and so are no part of a shard's state."""
    unsaved_kinds: set[type] = field(default_factory=set)
    """The classes whose state no checkpoint can hold. That is found out and logged only once."""

    def __post_init__(self) -> None:
        # Older releases of fsspec hang in a forked process. A Hugging Face stream cures that only if it sees a worker.
        if get_worker_info() is not None:
            fsspec.asyn.reset_lock()


class Mark(NamedTuple):
    """How to get a block of a shard's samples again. It holds none of them."""

    lap: int
    """How often the shard has ended in this pass."""
    length: int | None
    """The samples of its first lap, once that has ended."""
    start: int
    """The samples that it has given before this block."""
    position: Position
    """That after the block, so that its checksum covers the block."""
    recent: Snapshot | None
    """A state from before the block."""

    def export(self) -> dict[str, Any]:
        return self._asdict() | {"position": self.position.export(), "recent": exported(self.recent)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Mark":
        return cls(**saved)._replace(position=Position.load(saved["position"]))


class Piece(NamedTuple):
    """Some samples of one block."""

    samples: list[Any]
    mark: Mark


class Shard:
    """Gives a shard's samples block by block, and starts it again whenever it ends. Use it inside `by_itself`.

    A block is as large as the shuffle buffer. It leaves in a random order while the next takes its place. So a resume
    can fill the buffer by reading one block again, and a checkpoint need not hold it.
    """

    def __init__(self, reading: Reading, number: int) -> None:
        self._reading, self.number = reading, number
        self.length: int | None = None
        """That of the first lap, once it has ended."""
        self._given = 0
        self._block: list[Any] = []
        """What is left of it, with the next sample last."""
        self._coming: list[Any] = []
        self._recent: Snapshot | None = None
        """A state from before the coming block."""
        self._mark = Mark(0, None, 0, Position(), None)
        self._begin_lap(0)

    def read(self, samples: int) -> list[Piece]:
        """The next samples. They are fewer only once, where the first lap ends, since no second one may be needed."""
        pieces, end = [], self._given + samples
        while self._given < end:
            if not self._block and not self._take_the_next_block():
                if self.length is None:
                    self.length = self._given
                    break
                self._begin_another_lap()
            piece = [self._block.pop() for _ in range(min(end - self._given, len(self._block)))]
            pieces.append(Piece(piece, self._mark))
            self._given += len(piece)
        if self._lap.block_size > CHUNK:
            self._read_ahead(self._lap.block_size - len(self._block))
        return pieces

    def seek(self, given: int, mark: Mark | None, *, trusts_state: bool) -> Way | None:
        """Goes to the place after so many samples, and tells how. With no mark, it reads forward unchecked."""
        if mark is None:
            while self._given < given:
                self.read(min(CHUNK, given - self._given))
            return "proven"
        self._begin_lap(mark.lap)
        way, block = self._lap.seek(replace(mark.position, recent=mark.recent), trusts_state=trusts_state)
        self.length, self._given, self._recent = mark.length, given, self._lap.cursor.position.recent
        self._set_block(block, mark)
        del self._block[max(len(block) - (given - mark.start), 0) :]
        return way

    def _begin_lap(self, lap: int) -> None:
        self._lap = _Lap(self._reading, self.number, lap)
        self._coming, self._recent = [], None

    def _begin_another_lap(self) -> None:
        self._begin_lap(self._lap.number + 1)
        if not self._take_the_next_block():
            raise ConfigurationError(
                f"`make({self.number}, {self._reading.shards})` has given no sample when it was called again. It must "
                "return a new iterable each time, and not an iterator that is used up."
            )

    def _read_ahead(self, samples: int) -> None:
        while len(self._coming) < samples and (chunk := self._lap.cursor.take(1)):
            self._coming += chunk[0].samples
            self._reading.show_progress()  # One batch may have to wait for a buffer, or for a chunk of every shard.

    def _take_the_next_block(self) -> bool:
        self._read_ahead(self._lap.block_size)
        block, self._coming, at = self._coming, [], self._lap.cursor.position
        if block:
            mark = Mark(self._lap.number, self.length, self._given, replace(at, recent=None), self._recent)
            self._set_block(block, mark)
            self._recent = at.recent
        return bool(block)

    def _set_block(self, block: list[Any], mark: Mark) -> None:
        self._block, self._mark = block[::-1], mark
        if self._reading.shuffle > 1:
            random.Random(derive(self._reading.seed, "shuffle", self.number, mark.start)).shuffle(self._block)


class _Chunk(list[Any]):
    """A checksum sees only every fourth of its `samples`, as it sees only some values of a batch."""

    def __init__(self, samples: list[Any]) -> None:
        super().__init__(samples[::-4])
        self.samples = samples


class _Lap:
    """What one call of `make` gives. Its cursor's items are chunks, which it checks and finds as any stream's."""

    def __init__(self, reading: Reading, shard: int, number: int) -> None:
        self._reading, self._shard, self.number = reading, shard, number
        self.block_size = reading.shuffle if reading.shuffle > 1 else CHUNK
        self._chunks_in_a_block = -(-self.block_size // CHUNK)
        self._data: Any = None
        self._held: HeldGenerators | None = None
        self._state_to_load: dict[str, Any] | None = None
        self._wanted: dict[int, list[Any]] = {}
        """The chunks to keep while the cursor seeks, by their numbers."""
        traits: dict[str, Any] = {"is_quiet": reading.is_quiet, "show_progress": reading.show_progress}
        source = Source(self._chunks, lambda _: None, keeper=self, may_remember=False, may_skip=False, **traits)
        self.cursor = SeekingCursor(source)

    def seek(self, position: Position, *, trusts_state: bool) -> tuple[Way | None, list[Any]]:
        """Returns how it has got to a block's end, and that block, which it has read on the way."""
        first = (position.offset - 1) // self._chunks_in_a_block * self._chunks_in_a_block
        self._wanted = {number: [] for number in range(first, position.offset)}
        self.cursor.expect(position, None)
        way = self.cursor.seek(trusts_state=trusts_state)
        chunks, self._wanted = self._wanted.values(), {}
        return way, [sample for chunk in chunks for sample in chunk]

    def state_dict(self) -> dict[str, Any] | None:
        if type(self._data) in self._reading.unsaved_kinds:
            self.cursor.source.keeper = None
            return None
        self._held = self._held or self._generators()
        return {"data": self._data.state_dict(), "generators": self._held.states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state_to_load = state

    def _generators(self) -> HeldGenerators:
        return HeldGenerators({"data": self._data}, self._reading.outer_generators)

    def _chunks(self, position: Position) -> Iterator[_Chunk]:
        reading, chunk = self._reading, list[Any]()
        try:
            # All shards begin with the same random numbers, since they may rely on one shuffle to pick their files.
            seed_host(derive(reading.seed, "make"))
            samples = self._open()
            chunk += islice(samples, 0 if position.offset else 1)
            for number in count(position.offset):
                size = min(CHUNK, self.block_size - number % self._chunks_in_a_block * CHUNK)
                seed_host(derive(reading.seed, self._shard, self.number, number))
                chunk += islice(samples, size - len(chunk))
                if number in self._wanted:
                    self._wanted[number] = chunk
                if not chunk:
                    return
                yield _Chunk(chunk)
                chunk = []
                if self.cursor.source.keeper is None and has_state(self._data):
                    reading.unsaved_kinds.add(type(self._data))
        except Exception as error:
            if not isinstance(error, BallastError):
                add_note(error, f"Ballast: this has come from `make({self._shard}, {reading.shards})`.")
            if isinstance(error, IndexError) and self._data is None:  # A Hugging Face stream's `shard` says no more.
                add_note(error, f"If the data has fewer than {reading.shards} files, use fewer shards or more files.")
            raise

    def _open(self) -> Iterator[Any]:
        reading, state, self._state_to_load = self._reading, self._state_to_load, None
        self._data, self._held = (data := reading.make(self._shard, reading.shards)), None
        if isinstance(data, str | bytes | dict) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            raise ConfigurationError(
                f"`make({self._shard}, {reading.shards})` must return an iterable of that shard's samples; got a "
                f"{type(data).__name__}."
            )
        if reading.epoch is not None:
            tell_epoch(data, reading.epoch)
        if state is not None:
            self._data.load_state_dict(state["data"])
            self._generators().restore(state["generators"])
        elif not has_state(data):
            self.cursor.source.keeper = None
        return self._samples(is_resumed=state is not None)

    def _samples(self, *, is_resumed: bool) -> Iterator[Any]:
        """It calls `iter` only once, and only when a sample is due, since that may already read one."""
        for sample in self._data:
            # A Hugging Face stream would start each later pass from the loaded state, should `make` return it again.
            if is_resumed and hasattr(self._data, "_starting_state_dict"):
                self._data._starting_state_dict, is_resumed = None, False
            yield sample


@contextmanager
def by_itself() -> Iterator[None]:
    """Inside the block a shard may seed the global generators, and sees no worker.

    Hugging Face's streams, and many others, would split the shard among the workers once more, and lose the rest.
    """
    worker, torchs_worker._worker_info = torchs_worker._worker_info, None
    try:
        with putting_generators_back(torch.device("cpu")):
            yield
    finally:
        torchs_worker._worker_info = worker
