"""Tells, in a few calls for the whole model, whether any tensor has moved to other memory.

Engines, optimizers and `Module.to` replace storage. A view that is kept from step to step holds the old memory, so no
new tensor can have its address. A parameter that is kept follows its own storage. A weight that is only reshaped or
transposed in its own memory does not count as moved.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names


class Addresses:
    """The whereabouts of all weights: a call gives the address of each tensor that holds some."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._owners: dict[int, Tensor] = {}
        self._attributes: dict[int, str] = {}
        self._successors: Callable[[], object] | None = None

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

    def follow(self, successors: Callable[[], object]) -> None:
        """Takes the whereabouts of the parameters that have replaced some of these. All count as moved once."""
        self._successors = successors

    def __call__(self) -> list[object]:
        owners = self._owners.values()
        held = map(getattr, owners, self._attributes.values(), owners)
        found: list[object] = [*map(Tensor.data_ptr, self._tensors.values()), *map(Tensor.data_ptr, held)]
        return found if self._successors is None else [*found, self._successors, self._successors()]


class Children:
    """The direct submodules of some modules, as they were when this was made."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: list[Any] = [module._modules for module in modules if isinstance(module._modules, dict)]
        # They are kept alive, so that no new module can have the id of one of them.
        self._kept = list(chain.from_iterable(map(dict.values, self._tables)))
        self._ids = list(map(id, self._kept))

    def have_changed(self) -> bool:
        return list(map(id, chain.from_iterable(map(dict.values, filter(None, self._tables))))) != self._ids


class BufferSlots:
    """The whereabouts of all buffers. A module may assign, reshape or remove one, and may itself be replaced."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._paths: list[str] = []
        self._names: list[str] = []
        self._tables: list[Any] = []
        self._children: Children | None = None

    def watch(self, path: str) -> Callable[[], object]:
        """Returns the `whereabouts` of the shard of the buffer with that clean name."""
        self._paths.append(path)
        self._names.append(path.rpartition(".")[2])
        self._children = None
        return self

    def read(self, path: str) -> Any:
        """The buffer that has that clean name now, or None."""
        table, name = self._find(path)[1], path.rpartition(".")[2]
        return table[name] if table else None

    def _find(self, path: str) -> tuple[list[nn.Module], Any]:
        """The modules on the way to a buffer, wrappers included, and its table. That is empty if it has gone."""
        *parts, name = path.split(".")
        way = [self._root]
        while parts or name not in way[-1]._buffers:
            children = way[-1]._modules
            wrapped = next(filter(children.__contains__, names.WRAPPER_PARTS), None)
            key = parts.pop(0) if parts and parts[0] in children else wrapped
            if key is None or (child := children[key]) is None:
                return way, {}
            way.append(child)
        return way, way[-1]._buffers

    def _find_tables(self) -> None:
        """TorchScript keeps its tables in C++, so its buffers are not found, and count as moved each time."""
        found = list(map(self._find, self._paths))
        self._tables = [table if isinstance(table, dict) else {} for _, table in found]
        self._children = Children({id(module): module for way, _ in found for module in way[:-1]}.values())

    def __call__(self) -> object:
        if self._children is None or self._children.have_changed():
            self._find_tables()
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
