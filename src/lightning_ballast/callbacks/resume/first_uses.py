"""The batches with which a map-style dataset has set itself up in each process, by making a generator or a table.

A run that never stops loads each sample once, so those batches cannot be seeded like the others. A resume therefore
loads them again, each in its own worker, and so leaves its new processes as the former ones were.
"""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from lightning_ballast.callbacks.resume.cursor import Position


class Request(NamedTuple):
    """A batch to load. Without a seed, it only lets a worker's turn pass."""

    indices: Any = None
    seed: int | None = None
    is_replay: bool = False


class _Use(NamedTuple):
    when: tuple[int, int, int]
    worker: int
    indices: Any
    seed: int


class FirstUses:
    """Notes those batches as they arrive, and orders them again for new processes."""

    def __init__(self) -> None:
        self._uses: dict[tuple[int, int], _Use] = {}
        self._are_replayed = True

    def __bool__(self) -> bool:
        return bool(self._uses)

    def note(self, position: Position, worker: int, indices: Any, seed: int) -> None:
        self._uses.setdefault((worker, seed), _Use(_when(position), worker, indices, seed))

    def export(self, position: Position) -> list[tuple[Any, ...]]:
        return [tuple(use) for use in self._uses.values() if use.when <= _when(position)]

    def load(self, saved: list[tuple[Any, ...]], processes_then: int, processes: int) -> None:
        """Each further process repeats what one of the former ones has done."""
        uses = [_Use(*each) for each in saved]
        uses = [use._replace(worker=own) for use in uses for own in range(use.worker, processes, processes_then)]
        self._uses, self._are_replayed = {(use.worker, use.seed): use for use in uses}, False

    def replay(self, position: Position, processes: int, *, outlive_a_pass: bool, but: int | None) -> Iterator[Request]:
        """What is to be loaded before reading on from a position, in whole rounds. It leaves out the seed `but`."""
        now, uses = _when(position), list(self._uses.values())
        if outlive_a_pass:  # The pass may have started again.
            uses = [use._replace(when=min(use.when, now)) for use in uses]
            due = [] if self._are_replayed else uses
        else:  # The bookmark may still lie in the pass before.
            uses = [use for use in uses if (position.epoch, position.passes - 1, 0) <= use.when <= now]
            due = [use for use in uses if use.when[:2] == now[:2]]
        self._uses, self._are_replayed = {(use.worker, use.seed): use for use in uses}, True
        queues = [
            [Request(use.indices, use.seed, is_replay=True) for use in due if use.worker == worker and use.seed != but]
            for worker in range(processes)
        ]
        return chain.from_iterable(zip_longest(*queues, fillvalue=Request()))


def _when(position: Position) -> tuple[int, int, int]:
    return position.epoch, position.passes, position.offset
