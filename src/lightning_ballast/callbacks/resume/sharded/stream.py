"""The public `ShardedStream`, and how it is read where no position is kept."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_ballast import arguments
from lightning_ballast.callbacks.resume.sharded.shard import CHUNK, Reading, Shard, by_itself
from lightning_ballast.core import Loaders, Run
from lightning_ballast.core.generators import derive
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy import collective_log


class _Job(NamedTuple):
    """What a stream needs to know of the job that reads it."""

    ranks: int
    share: tuple[int, int] | None = None
    is_evaluating: bool = False


_running_jobs: list[Callable[[], _Job]] = []


class ShardedStream(IterableDataset[Any]):
    """A stream of a fixed number of shards, which gives each step the same samples on any number of ranks and workers.

    It takes one sample from each shard in turn. With `ExactResume`, a run can stop at any step, and go on with any
    number of ranks that divides `shards`. Give it to a stock `DataLoader`.

    Args:
        make: `make(shard, shards)` returns a new iterable of that shard's samples. If that has `state_dict` and
            `load_state_dict`, a resume need not read it forward.
        shards: The number of shards. Choose a multiple of each number of data-parallel ranks that you may use.
        shuffle: The samples in each shard's shuffle buffer. With 0, a shard keeps its order.
        share: `(rank, ranks)`, for reading it on several ranks without `ExactResume`. It then gives each sample of that
            rank's shards once, and you see to it that no rank waits for one that has run out.

    Raises:
        ConfigurationError: The ranks do not divide `shards`, a training shard is empty, or several ranks read the
            stream with neither `ExactResume` nor `share`.
    """

    def __init__(
        self,
        make: Callable[[int, int], Iterable[Any]],
        shards: arguments.Count,
        *,
        shuffle: arguments.Count = 0,
        share: tuple[int, int] | None = None,
    ) -> None:
        if not callable(make):
            raise ConfigurationError(
                f"`make` must be a function that returns a shard's samples, as `make(shard, shards)`; got a "
                f"{type(make).__name__}."
            )
        self.make, self.shards = make, arguments.whole_number("shards", shards, at_least=1)
        self.shuffle = arguments.whole_number("shuffle", shuffle, at_least=0)
        self.share = None if share is None else _checked_share(share)
        self._pickled_in: tuple[Any, ...] = tuple(_Job(1))
        self._passes = 0

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned cannot see the job."""
        return vars(self) | {"_pickled_in": tuple(self._job())}

    def __iter__(self) -> Iterator[Any]:
        """Each sample of this rank's and this worker's shards, once. For training, `ExactResume` reads in its place."""
        job, worker = self._job(), get_worker_info()
        if (share := self.share or job.share) is None and job.ranks > 1:
            raise ConfigurationError(
                f"A ShardedStream on {job.ranks} ranks needs `lb.ExactResume()` among the callbacks, which tells it "
                "each rank's share and ends the data on all ranks together. To read it in a loop of your own, give it "
                "`share=(rank, ranks)`."
            )
        self._passes += 1
        if job.is_evaluating:  # Each evaluation meets the same samples.
            seed = 0
        elif worker is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        else:  # All workers need the same seed, and persistent ones a new one for each pass.
            seed = derive(worker.seed - worker.id, self._passes)
        rank, ranks = share or (0, 1)
        own = range(rank, self.shards, ranks)[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        reading = Reading(self.make, self.shards, self.shuffle, seed)
        yield from _in_turn([Shard(reading, number) for number in own])

    def _job(self) -> _Job:
        job = _running_jobs[-1]() if _running_jobs else _Job(collective_log.ranks())
        return _Job(*self._pickled_in) if job == _Job(1) and get_worker_info() else job


@contextmanager
def serving_streams(run: Run) -> Iterator[None]:
    """Tells each stream that is read inside the block this rank's share, and keeps the ranks of an evaluation even."""
    loaders, (share, shares) = run.use(Loaders), run.host.data_share
    _running_jobs.append(lambda: _Job(shares, (share, shares), loaders.is_evaluating()))
    try:
        with loaders.evening_out_evaluations(holds_a_sharded_stream) if shares > 1 else nullcontext():
            yield
    finally:
        _running_jobs.pop()


def holds_a_sharded_stream(loader: object) -> bool:
    """Whether a loader reads one, by itself or through a dataset that wraps it."""
    level = [loader]
    for _ in range(4):
        if any(isinstance(each, ShardedStream) for each in level):
            return True
        held = [value for each in level for value in getattr(each, "__dict__", {}).values()]
        listed = [member for value in held if isinstance(value, list | tuple) for member in value[:100]]
        level = [each for each in (*held, *listed) if isinstance(each, IterableDataset)]
    return False


def _in_turn(shards: list[Shard]) -> Iterator[Any]:
    while shards := [shard for shard in shards if shard.length is None]:
        with by_itself():
            columns = [list(chain.from_iterable(piece.samples for piece in shard.read(CHUNK))) for shard in shards]
        yield from (column[row] for row in range(CHUNK) for column in columns if row < len(column))


def _checked_share(share: Any) -> tuple[int, int]:
    parts = [arguments.whole_number("share", each, at_least=0) for each in arguments.as_list(share)]
    if len(parts) != 2 or parts[0] >= parts[1]:
        raise ConfigurationError(f"`share` must be a rank and the number of ranks, such as (0, 4); got {share!r}.")
    return parts[0], parts[1]
