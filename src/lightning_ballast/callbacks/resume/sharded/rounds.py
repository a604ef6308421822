"""Reads a rank's shards, in its own process or in workers. A round has one chunk of each shard."""

import io
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_ballast.callbacks.resume.checksums import Checksum
from lightning_ballast.callbacks.resume.seeking import Way
from lightning_ballast.callbacks.resume.sharded.shard import CHUNK, Mark, Piece, Reading, Shard, by_itself
from lightning_ballast.callbacks.resume.sharded.stream import ShardedStream
from lightning_ballast.core.generators import fingerprint, is_on_the_host, state_of
from lightning_ballast.core.held_generators import HeldGenerators
from lightning_ballast.core.loader_workers import end_workers
from lightning_ballast.errors import ConfigurationError

_AS_BEFORE: dict[str, Any] = {}
"""It stands for a state that has been sent already, since one may be large."""
_SECONDS_BETWEEN_LOOKS = 0.5
_TIMED_OUT = "DataLoader timed out"
"""torch's error begins so. Its iterator can go on after it."""


@dataclass
class Start:
    """Where a pass begins."""

    row: int = 0
    """The samples that each shard has given."""
    marks: dict[int, Mark | None] = field(default_factory=dict)
    trusts_state: bool = False


class _Column(NamedTuple):
    """A shard's part of a round."""

    shard: int
    pieces: list[Piece]
    length: int | None


class OwnShards:
    """Gives one sample of each of this rank's shards in turn, whichever worker has read it."""

    def __init__(self, loader: DataLoader[Any], numbers: range, show_progress: Callable[[], None]) -> None:
        self._loader, self._numbers, self._show_progress = loader, numbers, show_progress
        self._workers: DataLoader[Any] | None = None
        self._iterator: Any = None
        self._rounds = _Rounds(loader, numbers)

    def open(self, seed: int, epoch: int, start: Start) -> list[Way | None]:
        """Begins a pass, and returns how each shard has got to the start."""
        self._start_readers(seed, epoch, start)
        numbers = self._numbers
        self._queues: dict[int, deque[tuple[Any, Mark]]] = {number: deque() for number in numbers}
        self._recent: dict[int, Any] = {}
        self._rows = dict.fromkeys(numbers, start.row)
        """The samples of each shard's first lap that have arrived."""
        self._turn, self._longest = 0, 0
        self.marks = [start.marks.get(number) for number in numbers]
        """Those of the last sample that each shard has given."""
        self.lengths: dict[int, int] = {}
        """Those of the shards that have ended."""
        self.beginnings: dict[int, Checksum] = {}
        """For each shard, the checksum of its first block since the start."""
        ways = [way for own in self._from_each_reader() for way in own]
        if None not in ways:
            self._take_a_round()
        if empty := [number for number, length in self.lengths.items() if not length]:
            raise ConfigurationError(
                f"`make({empty[0]}, {self._rounds.stream.shards})` gives no sample, but each step takes its samples "
                "from all shards in turn. Use fewer shards, or split the data more finely."
            )
        return ways

    def longest(self, rows: int) -> tuple[int, bool]:
        """Reads until some shard is known to have so many samples. Returns the most known, and whether that is all."""
        while self._longest < rows and len(self.lengths) < len(self._numbers):
            self._take_a_round()
        return self._longest, len(self.lengths) == len(self._numbers)

    def take(self, samples: int) -> list[Any]:
        taken, numbers = [], self._numbers
        for _ in range(samples):
            while not (queue := self._queues[numbers[self._turn]]):
                if numbers[self._turn] in self.lengths:
                    self._rounds.needs_repeats.fill_(True)
                self._take_a_round()
            sample, self.marks[self._turn] = queue.popleft()
            taken.append(sample)
            self._turn = (self._turn + 1) % len(numbers)
        return taken

    def close(self, *, keeps_workers: bool = False) -> None:
        if not (keeps_workers and self._workers is not None and self._workers.persistent_workers):
            end_workers(self._iterator)
            self._workers = self._iterator = None
        self._queues = {}

    def _start_readers(self, seed: int, epoch: int, start: Start) -> None:
        loader, rounds = self._loader, self._rounds
        self.close(keeps_workers=not start.row)
        rounds.start, workers = start, min(loader.num_workers, len(self._numbers))
        if self._workers is None and workers:
            for shared in (rounds.seed_and_epoch, rounds.needs_repeats, rounds.progress):
                shared.share_memory_()
            ahead = (loader.prefetch_factor or 1) * (loader.batch_size or 1) * workers
            self._workers = DataLoader(
                rounds,
                batch_size=None,
                num_workers=workers,
                collate_fn=_packed,
                worker_init_fn=rounds.start_worker,
                generator=torch.Generator(torch.get_default_device()),
                prefetch_factor=max(2, -(-ahead // (CHUNK * len(self._numbers)))),
                multiprocessing_context=loader.multiprocessing_context,
                persistent_workers=loader.persistent_workers,
            )
        rounds.seed_and_epoch.copy_(torch.tensor([seed, epoch], device="cpu"))
        rounds.needs_repeats.fill_(False)
        if self._iterator is not None:  # Persistent workers first finish their rounds, which may take long.
            self._iterator._timeout = 0
        reader = rounds.read(self._numbers, self._show_progress) if self._workers is None else self._workers
        self._iterator = iter(reader)

    def _from_each_reader(self) -> list[Any]:
        if self._workers is None:
            return [next(self._iterator)]
        return [self._from_a_worker() for _ in range(self._workers.num_workers)]

    def _from_a_worker(self) -> Any:
        """Workers may take long over a seek or a buffer. So the loader's `timeout` and a watchdog go by progress."""
        iterator, patience = self._iterator, self._loader.timeout or math.inf
        seen, idle = int(self._rounds.progress), 0.0
        iterator._timeout = _SECONDS_BETWEEN_LOOKS
        while True:
            try:
                return pickle.loads(next(iterator).numpy())
            except RuntimeError as error:
                if not str(error).startswith(_TIMED_OUT):
                    raise
            if seen != (seen := int(self._rounds.progress)):
                idle = 0.0
                self._show_progress()
            elif (idle := idle + _SECONDS_BETWEEN_LOOKS) >= patience:
                raise RuntimeError(f"{_TIMED_OUT} after {patience} seconds in which no shard gave {CHUNK} samples.")

    def _take_a_round(self) -> None:
        for shard, pieces, length in (column for own in self._from_each_reader() for column in own):
            for samples, mark in pieces:
                if mark.recent == _AS_BEFORE:
                    mark = mark._replace(recent=self._recent[shard])
                self._recent[shard] = mark.recent
                self.beginnings.setdefault(shard, mark.position.checksum)
                self._queues[shard].extend(zip(samples, repeat(mark)))
                self._rows[shard] += len(samples)
            if length is not None:
                self.lengths[shard] = self._rows[shard] = length
        self._longest = max(self._rows.values())


class _Rounds(IterableDataset[Any]):
    """Gives how its shards have got to the start, and then rounds without end."""

    def __init__(self, loader: Any, numbers: range) -> None:
        self.stream: ShardedStream = loader.dataset
        self.start, self._numbers, self._start_worker = Start(), numbers, loader.worker_init_fn
        self.seed_and_epoch = torch.zeros(2, dtype=torch.int64, device="cpu")
        """Persistent workers find those of each later pass here."""
        self.needs_repeats = torch.zeros((), dtype=torch.bool, device="cpu")
        """Until it is set, no shard starts again, since workers would fill its buffer for nothing at an epoch's end."""
        self.progress = torch.zeros((), dtype=torch.int64, device="cpu")

    def start_worker(self, number: int) -> None:
        """The user's `worker_init_fn` still finds its own dataset in the worker."""
        object.__setattr__(get_worker_info(), "dataset", self.stream)
        if self._start_worker is not None:
            self._start_worker(number)

    def __iter__(self) -> Iterator[Any]:
        worker: Any = get_worker_info()
        progress = self.progress.numpy()
        return self.read(self._numbers[worker.id :: worker.num_workers], lambda: progress.fill(progress + 1))

    def read(self, numbers: range, show_progress: Callable[[], None]) -> Iterator[Any]:
        stream, (seed, epoch), start, self.start = self.stream, self.seed_and_epoch.tolist(), self.start, Start()
        outer = {
            name: each for name, each in HeldGenerators({"make": stream.make}).by_name().items() if is_on_the_host(each)
        }
        reading = Reading(
            *(stream.make, stream.shards, stream.shuffle, seed, epoch),
            is_quiet=numbers[0] > 0,
            show_progress=show_progress,
            outer_generators=list(outer.values()),
        )
        shards, sent = [Shard(reading, number) for number in numbers], dict[int, Any]()
        with by_itself():
            ways = [
                each.seek(start.row, start.marks.get(each.number), trusts_state=start.trusts_state) for each in shards
            ]
        yield ways
        for number in count(1) if None not in ways else ():
            watched = outer if number.bit_count() == 1 else {}  # A look takes a while, so it comes ever less often.
            before = _fingerprints(watched)
            repeats = bool(self.needs_repeats)
            with by_itself():
                columns = [_column(shard, sent, repeats=repeats) for shard in shards]
            if drawn := [name for name, now in _fingerprints(watched).items() if now != before[name]]:
                raise ConfigurationError(
                    f"The shards draw from the random generator `{drawn[0]}`, which was made outside `make`, so their "
                    "samples would depend on which of them share a process. Make it inside `make`, with a seed that "
                    "follows from `shard`, or draw from torch's, numpy's or Python's global generator."
                )
            yield columns


def _column(shard: Shard, sent: dict[int, Any], *, repeats: bool) -> _Column:
    pieces = []
    for samples, mark in shard.read(CHUNK) if repeats or shard.length is None else ():
        is_known = mark.recent is not None and mark.recent is sent.get(shard.number)
        pieces.append(Piece(samples, mark._replace(recent=_AS_BEFORE) if is_known else mark))
        sent[shard.number] = mark.recent
    return _Column(shard.number, pieces, shard.length)


def _fingerprints(generators: dict[str, Any]) -> dict[str, int]:
    return {name: fingerprint(state_of(each)) for name, each in generators.items()}


class _SamplePickler(pickle.Pickler):
    """torch's own way is slow for a small tensor, and takes along all the memory that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.requires_grad:
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # numpy lacks its type or its layout.
            return torch.from_numpy, (value.numpy(),)
        return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _packed(message: Any) -> Tensor:
    """A round as one tensor. Each of its own tensors would need a piece of shared memory and a file descriptor."""
    _SamplePickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
