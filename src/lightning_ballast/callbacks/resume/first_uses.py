"""The batches with which a map-style dataset has set itself up in each process, by making a generator or a table.

A run that never stops loads each sample once, so those batches cannot be seeded like the others. A resume therefore
loads them again, each in its own worker, and so leaves its new processes as the former ones were.
"""

import dis
import inspect
from collections import deque
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import chain, zip_longest
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.core.generators import is_users_code
from lightning_ballast.core.held_generators import HeldGenerators

_LOADING_METHODS = ("__getitem__", "__getitems__", "__call__", "forward")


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


def may_set_itself_up(source: Any, held: HeldGenerators) -> bool:
    """Whether loading may leave something behind in a source. No load can show that in time, so its code tells."""
    for part in (source, *held.searched_objects()):
        kind: type = type(part)
        stores, names = _loading_code(kind, is_dataset=part is source or isinstance(part, Dataset))
        named = (getattr(part, "__dict__", {}).get(name) for name in names)
        if stores or any(isinstance(each, dict | list | set | deque) and not each for each in named):
            return True
    return False


@lru_cache(maxsize=1024)
def _loading_code(kind: type, *, is_dataset: bool) -> tuple[bool, set[str]]:
    """Whether it sets an attribute, and the names that it uses. A library's transforms set some for each sample."""
    names, left = set[str](), set(_LOADING_METHODS)
    while left:
        names.add(name := left.pop())
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            if isinstance(member, cached_property) or hasattr(type(member), "cache_info"):
                return True, names
            function = member.fget if isinstance(member, property) else member
            code = getattr(inspect.unwrap(function), "__code__", None) if type(function) is FunctionType else None
            if code is not None and (is_dataset or is_users_code(code)):
                if any(each.opname in ("STORE_ATTR", "STORE_GLOBAL") for each in dis.get_instructions(code)):
                    return True, names
                left |= set(code.co_names) - names
    return not names.isdisjoint({"setattr", "vars", "__dict__"}), names


def _when(position: Position) -> tuple[int, int, int]:
    return position.epoch, position.passes, position.offset
