"""Running means that a model keeps outside its buffers, such as a REINFORCE baseline or a scaler of rewards."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.state.attributes import Slot, holds_values, is_a_helpers_class, view_of
from lightning_ballast.strategy.large_buffers import LargeBuffers, is_large

_DEPTH, _MOST_MEMBERS = 2, 64
"""The search runs in each step. A deeper or a longer table holds data or settings."""
_NUMBERS = {float, np.float32, np.float64, int, type(None)}
"""A mean may begin as 0 or as None."""
_ARRAYS = (Tensor, np.ndarray)
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

ModuleSlot = tuple[str, dict[str, Any], str]
"""A module's prefix, its attributes, and the name of one."""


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
        self._members: list[tuple[Slot, Any]] = []
        self._arrays: dict[str, Tensor] = {}
        """They need copies, since `+=` changes them in place."""
        self._kinds: list[Any] = []
        self._copies = Copies({})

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
        self._search(self._to_search, _DEPTH, seen=set())

        kinds = [(each.shape, each.dtype, each.device) for each in self._arrays.values()]
        if kinds == self._kinds:
            self._copies.renew(self._arrays)
        else:
            self._kinds, self._copies = kinds, Copies(self._arrays, LargeBuffers())

    def put_back(self) -> None:
        attributes = (((table, key), value) for (_, table, key), value in zip(self._slots, self._values, strict=False))
        for (table, key), earlier in chain(attributes, self._members):
            if earlier is not ... and table.get(key) is not earlier and _is_spoiled(table.get(key)):
                table[key] = earlier
        self._copies.put_back({name: each for name, each in self._arrays.items() if _is_spoiled(each)})

    def forget(self) -> None:
        self._values, self._members, self._arrays = (), [], {}

    def _search(self, slots: Iterable[Slot], depth: int, seen: set[int]) -> None:
        for table, key in slots:
            value = table.get(key, ...)
            if (kind := type(value)) in _NUMBERS:
                self._members.append(((table, key), value))
            elif kind in _ARRAYS:
                if (floats := _floats_of(value)) is not None and not is_large(floats):
                    self._members.append(((table, key), value))
                    self._arrays[str(len(self._arrays))] = floats
            elif depth and id(value) not in seen and self._has_members(kind):
                seen.add(id(value))
                members = value if kind is dict else getattr(value, "__dict__", None)
                if type(members) is dict and len(members) <= _MOST_MEMBERS:
                    self._search([(members, name) for name in list(members)], depth - 1, seen)

    def _has_members(self, kind: type) -> bool:
        if kind not in self._is_a_helper:
            self._is_a_helper[kind] = is_a_helpers_class(kind)
        return kind is dict or self._is_a_helper[kind]


def _floats_of(value: Tensor | np.ndarray) -> Tensor | None:
    """A view of its values, if they are floats and can be written to."""
    view = view_of(value) if isinstance(value, np.ndarray) else value
    if view is None or view.dtype not in _FLOATS:
        return None
    view = view.detach() if view.requires_grad else view
    return view if holds_values(view) else None


def _is_spoiled(value: Any) -> bool:
    """Whether it is a number or an array that is not finite. A matrix may have infinities, as a mask does."""
    if type(value) in _ARRAYS and (floats := _floats_of(value)) is not None:
        return bool((floats.isnan() if floats.ndim > 1 else ~floats.isfinite()).any())
    return isinstance(value, float | np.floating) and not np.isfinite(value)
