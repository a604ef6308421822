"""Tells, in a few calls for the whole model, whether any tensor has moved to other memory.

Engines, optimizers and `Module.to` replace storage. A view that is kept from step to step holds the old memory, so no
new tensor can have its address. A parameter that is kept follows its own storage. A weight that is only reshaped or
transposed in its own memory does not count as moved.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn


class Addresses:
    """The whereabouts of all weights: a call gives the address of each tensor that holds some."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._owners: dict[int, Tensor] = {}
        self._attributes: dict[int, str] = {}

    def watch(self, holder: Tensor, attribute: str | None) -> Callable[[], object]:
        """Returns the `whereabouts` of a shard that lies in `holder`, or in that attribute of it once it has one."""
        held = holder if attribute is None else getattr(holder, attribute, holder)
        if not _has_an_address(held):
            return object  # Each call gives a new one, so the shard counts as moved each time.
        if attribute is None:
            self._tensors[id(holder)] = holder
        else:
            self._owners[id(holder)], self._attributes[id(holder)] = holder, attribute
        return self

    def __call__(self) -> list[int]:
        owners = self._owners.values()
        held = map(getattr, owners, self._attributes.values(), owners)
        return [*map(Tensor.data_ptr, self._tensors.values()), *map(Tensor.data_ptr, held)]


class BufferSlots:
    """The whereabouts of all buffers. It looks in the modules, which may also assign, reshape or remove one."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []

    def watch(self, module: nn.Module, name: str) -> Callable[[], object]:
        """Returns the `whereabouts` of that buffer's shard."""
        if not isinstance(module._buffers, dict):  # TorchScript keeps them in C++.
            return object
        self._tables.append(module._buffers)
        self._names.append(name)
        return self

    def __call__(self) -> object:
        buffers: list[Any] = list(map(dict.get, self._tables, self._names))
        if set(map(type, buffers)) != {Tensor} or set(map(attrgetter("layout"), buffers)) != {torch.strided}:
            return object()  # It equals no earlier result, so they count as moved.
        # A transpose has the address of its original, and perhaps its shape too.
        return [*map(Tensor.data_ptr, buffers), *map(attrgetter("shape"), buffers), *map(Tensor.stride, buffers)]


def _has_an_address(tensor: Tensor) -> bool:
    """A sparse tensor has none, and a subclass that dispatches for itself may only wrap other tensors."""
    kind = type(tensor)
    is_ordinary = issubclass(kind, nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return (kind is Tensor or is_ordinary) and tensor.layout == torch.strided
