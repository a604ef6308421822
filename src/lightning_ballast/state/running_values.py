"""Running means that a model keeps outside its buffers, such as a REINFORCE baseline or a scaler of rewards."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_ballast.classes import attributes_of
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.state.attributes import Slot, holds_values, is_a_helpers_class, view_of
from lightning_ballast.strategy.large_buffers import LargeBuffers, is_large
from lightning_ballast.strategy.shard import TensorSpec

_DEPTH, _MOST_MEMBERS = 2, 64
"""The search runs in each step. A deeper or a longer table holds data or settings."""
_NUMBERS = {float, np.float32, np.float64, int, type(None)}
"""A mean may begin as 0 or as None."""
_ARRAYS = (Tensor, np.ndarray)
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

ModuleSlot = tuple[str, dict[str, Any], str]
"""A module's prefix, its attributes, and the name of one."""


class _Array(NamedTuple):
    """Where an array was. A reference to it would keep its memory alive, and make NumPy refuse to resize it."""

    slot: Slot
    address: int
    is_numpy: bool
    is_trained: bool

    def put_back(self, copy: Tensor) -> None:
        table, key = self.slot
        if not _is_worse(now := table.get(key), copy):
            return
        floats = _floats_of(now)
        if floats is not None and floats.data_ptr() == self.address and TensorSpec.of(floats) == TensorSpec.of(copy):
            floats.data.copy_(copy)
        else:
            table[key] = copy.numpy().copy() if self.is_numpy else copy.clone().requires_grad_(self.is_trained)


class RunningValues:
    """The numbers and the small arrays in modules' attributes, and in the dicts and helper objects that those hold.

    One that a skipped step has spoiled goes back, or it would carry its NaN into all later steps. The others stay,
    since they may count what the run has seen.
    """

    def __init__(self) -> None:
        self._slots: Sequence[ModuleSlot] = ()
        self._values: Sequence[Any] = ()
        self._types: list[type] = []
        self._to_search: list[Slot] = []
        self._is_a_helper: dict[type, bool] = {}
        self._numbers: list[tuple[Slot, Any]] = []
        self._arrays: list[_Array] = []
        self._specs: list[TensorSpec] = []
        self._copies = Copies({})
        """Those of the arrays, which `+=` changes in place."""

    def take(self, slots: Sequence[ModuleSlot], values: Sequence[Any], *, but: Collection[str]) -> None:
        """`values` are those in the `slots`. The modules whose prefixes are in `but` are not searched."""
        self.forget()
        # Most attributes are settings, and this comparison is far cheaper than a look at each.
        if (types := list(map(type, values))) != self._types or slots is not self._slots:
            self._to_search = [
                (table, key)
                for (prefix, table, key), kind in zip(slots, types, strict=True)
                if prefix not in but and (kind in _ARRAYS or self._has_members(kind))
            ]
        self._slots, self._values, self._types = slots, values, types

        views: dict[str, Tensor] = {}
        for slot, value in self._search(self._to_search, _DEPTH, seen=set()):
            if type(value) in _NUMBERS:
                self._numbers.append((slot, value))
            elif (floats := _floats_of(value)) is not None and not is_large(floats):
                is_numpy = type(value) is np.ndarray
                is_trained = not is_numpy and value.requires_grad and value.is_leaf
                self._arrays.append(_Array(slot, floats.data_ptr(), is_numpy, is_trained))
                views[str(len(views))] = floats
        if (specs := [TensorSpec.of(each) for each in views.values()]) == self._specs:
            self._copies.renew(views)
        else:
            self._specs, self._copies = specs, Copies(views, LargeBuffers())

    def put_back(self) -> None:
        for array, copy in zip(self._arrays, self._copies.values.values(), strict=False):
            array.put_back(copy)
        attributes = (((table, key), value) for (_, table, key), value in zip(self._slots, self._values, strict=False))
        for (table, key), earlier in chain(attributes, self._numbers):
            if earlier is not ... and table.get(key) is not earlier and _is_worse(table.get(key), earlier):
                table[key] = earlier

    def forget(self) -> None:
        self._values, self._numbers, self._arrays = (), [], []

    def _search(self, slots: Iterable[Slot], depth: int, seen: set[int]) -> Iterator[tuple[Slot, Any]]:
        """Finds the numbers and the arrays that these slots lead to."""
        for table, key in slots:
            value = table.get(key, ...)
            if (kind := type(value)) in _NUMBERS or kind in _ARRAYS:
                yield (table, key), value
            elif depth and id(value) not in seen and self._has_members(kind):
                seen.add(id(value))
                members = value if kind is dict else attributes_of(value)
                if type(members) is dict and len(members) <= _MOST_MEMBERS:
                    yield from self._search([(members, name) for name in list(members)], depth - 1, seen)

    def _has_members(self, kind: type) -> bool:
        if kind not in self._is_a_helper:
            self._is_a_helper[kind] = is_a_helpers_class(kind)
        return kind is dict or self._is_a_helper[kind]


def _floats_of(value: Any) -> Tensor | None:
    """A view of its values, if it is an array of floats that can be written to."""
    view = view_of(value) if type(value) is np.ndarray else value
    if type(view) is not Tensor or view.dtype not in _FLOATS:
        return None
    view = view.detach() if view.requires_grad else view
    return view if holds_values(view) else None


def _is_worse(now: Any, earlier: Any) -> bool:
    """A mask has infinities all along, and a table may mark its gaps with NaN. Neither is the step's doing."""
    return _damage(now) > _damage(earlier)


def _damage(value: Any) -> tuple[bool, bool]:
    """Whether it has a NaN, and whether it has an infinity. Those of a matrix do not count, since it may be a mask."""
    if issubclass(type(value), float | np.floating):
        return bool(np.isnan(value)), bool(np.isinf(value))
    if (floats := _floats_of(value)) is None:
        return False, False
    return bool(floats.isnan().any()), floats.ndim < 2 and bool(floats.isinf().any())
