"""Takes back what a trial has done to the user's sampler or stream, and tells where that is not possible."""

import dis
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_ballast.callbacks.resume.checksums import is_data
from lightning_ballast.classes import attributes_of
from lightning_ballast.core.generators import GENERATORS, set_state_of, state_of

_LARGEST_ORDER = 2**24
_DEEPEST_WRAPPING = 30


class Undo:
    """Notes what some objects hold, so that a call puts it back in place: attributes, containers and generators.

    It cannot rewind a running iterator or the world outside, so whatever follows is checked too.
    """

    def __init__(self, owners: Iterable[object], *, leaving: object = None) -> None:
        self._steps: list[Callable[[], None]] = []
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """Those of each object, beside a copy."""
        self._copies: list[tuple[Any, Any]] = []
        """Each container and order, beside a copy."""
        self.reaches_a_channel = False
        seen, level = {id(leaving)}, list(owners)
        for _ in range(10):
            new = {id(each): each for each in level if id(each) not in seen}
            seen.update(new)
            level = [member for each in new.values() for member in self._note(each)]

    def __call__(self) -> None:
        for step in self._steps:
            step()
        for container, kept in self._copies:
            _refill(container, kept)

    def sees_a_change(self) -> bool:
        """Whether anything but a generator has changed."""
        return any(_differs(*each) for each in self._copies)

    def sees_a_memory(self) -> bool:
        """Whether an object has shuffled a list, counted up by one, or made an iterator and kept it."""
        lists = [(now, was) for now, was in self._copies if isinstance(now, list | np.ndarray) and len(now) == len(was)]
        changes = [(before.get(name), now) for own, before in self._attributes for name, now in own.items()]
        return any(_differs(*each) for each in lists) or any(
            now == was + 1 if type(was) is type(now) is int else was is None and _is_iterator(now)
            for was, now in changes
        )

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
                    self._copies.append((order, order.copy()))
        elif isinstance(value, list | dict | set | deque) and len(value) <= _LARGEST_ORDER:
            kept = dict(value) if isinstance(value, dict) else list(value)
            self._copies.append((value, kept))
            members = list(kept.values()) if isinstance(kept, dict) else kept
            # A long container is the data itself, unless it holds buckets that are shuffled in place.
            return members if len(members) <= 100 or type(members[0]) is list else ()
        elif isinstance(value, tuple):
            return value[:100]
        elif not type(value).__name__.endswith("DataLoaderIter") and is_data(value):
            attributes = getattr(value, "__dict__", {})
            self.reaches_a_channel |= holds_a_channel(value)
            self._attributes.append((attributes, dict(attributes)))
            return [attributes]
        return ()


def _differs(container: Any, kept: Any) -> bool:
    if isinstance(container, np.ndarray):
        return not np.array_equal(container, kept)
    now, was = (container.values(), kept.values()) if isinstance(container, dict) else (container, kept)
    return len(now) != len(was) or any(map(operator.is_not, now, was))


def _refill(container: Any, kept: Any) -> None:
    if isinstance(container, np.ndarray):
        np.copyto(container, kept)
    elif isinstance(container, dict):
        for key in container.keys() - kept.keys():
            del container[key]
        for key, value in kept.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(kept)


def holds_an_iterator(dataset: object) -> bool:
    """What is read from such a dataset may be gone for good."""
    return any(map(_is_iterator, getattr(dataset, "__dict__", {}).values()))


def iterators_inside(stream: object) -> list[object]:
    """The one-shot iterators that it holds, or that the streams inside it hold."""
    found: list[object] = []
    level, seen = [stream], {id(stream)}
    for _ in range(_DEEPEST_WRAPPING):
        held = [value for each in level for value in list((attributes_of(each) or {}).values())]
        new = {id(member): member for value in held for member in _first_members(value) if id(member) not in seen}
        seen.update(new)
        found += filter(is_one_shot, new.values())
        level = list(filter(_is_a_stream, new.values()))
    return found


def _is_a_stream(value: object) -> bool:
    """A loader with workers does not count. They read copies, and leave its own dataset as it was."""
    kind = type(value)
    has_workers = issubclass(kind, DataLoader) and getattr(value, "num_workers", 0) > 0
    return issubclass(kind, Iterable) and not issubclass(kind, Iterator) and is_data(value) and not has_workers


def is_one_shot(value: object) -> bool:
    """Other iterators may start again when `iter` is called on them."""
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)


def _first_members(value: Any) -> list[Any]:
    """Returns the first members of a container, which another thread may change, or any other value by itself."""
    if type(value) in (list, tuple, dict):
        return list(islice(value.values() if type(value) is dict else value, 100))
    return [value]


def holds_a_channel(dataset: object) -> bool:
    """Whether it holds a queue, a pipe or a socket of any library's, and so may be live."""
    kinds = {type(each) for each in getattr(dataset, "__dict__", {}).values()}
    return any(hasattr(kind, "recv") or (hasattr(kind, "put") and hasattr(kind, "empty")) for kind in kinds)


def may_be_used_up(dataset: object) -> bool:
    """Such a map-style dataset may pay no heed to the index, so none of its samples is loaded only to be dropped."""
    return holds_an_iterator(dataset) or holds_a_channel(dataset)


def ignores_its_index(dataset: object) -> bool:
    """Whether its `__getitem__` never looks at it. It may then take its samples from a client that nothing shows."""
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or code.co_argcount < 2:
        return False
    # From Python 3.13 on, one instruction may name two variables.
    named = (each.argval if isinstance(each.argval, tuple) else [each.argval] for each in dis.get_instructions(code))
    return not any(code.co_varnames[1] in each for each in named)


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, IOBase)
