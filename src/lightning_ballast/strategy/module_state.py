"""What a model's `state_dict` holds beside its parameters: persistent buffers, and extra state."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, count
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_ballast import names
from lightning_ballast.rules.buffers import is_statistic
from lightning_ballast.strategy.blanks import Blank, is_plain, local_values
from lightning_ballast.strategy.caching import Contents
from lightning_ballast.strategy.module_attributes import AttributeValues, ModuleAttributes

_KIND = attrgetter("shape", "dtype", "device", "layout")


@dataclass(frozen=True)
class ModuleStructure:
    buffers: dict[str, Blank | Tensor | None]
    """A tensor that cannot be filled in place, such as a sparse or an expanded one, stands here itself."""
    extra_states: dict[str, Any]
    attributes: AttributeValues


@dataclass(frozen=True, eq=False)
class BufferListing:
    """Where the persistent buffers stand among all entries of the modules' tables. It lasts while their kinds do."""

    signature: Any
    blanks: dict[str, Blank | None]
    plain: dict[str, int]
    """The positions of those that a `Blank` stands for."""
    odd: dict[str, int]
    """The positions of those that must be kept whole."""
    are_local: bool


class ModuleState:
    """To copy it, keep the `structure` and the values of the `tensors`. To restore it, `rebuild`, and fill those.

    Each call looks at the modules anew, since a buffer may appear, vanish or change its shape in any forward. Which
    modules those are is fixed, so take each copy from the `renewed` state, and restore it through that same one.
    """

    def __init__(self, module: nn.Module, excluded: Collection[str] = ()) -> None:
        self._root, self._excluded = module, excluded
        prefixes: dict[nn.Module, str] = {}
        for path, part in names.named_modules(module):
            prefixes.setdefault(part, f"{path}." if path else "")
        # A lazy module has no values to copy until its first forward.
        self._lazy = {part for part in prefixes if any(map(nn.parameter.is_lazy, part.buffers(recurse=False)))}
        self._prefixes = [(part, prefix) for part, prefix in prefixes.items() if part not in self._lazy]
        self._tables: list[Any] = [part._buffers for part, _ in self._prefixes]
        self._are_dicts = all(isinstance(table, dict) for table in self._tables)  # TorchScript's are not.
        innermost = {prefix: part for part, prefix in self._prefixes}  # A wrapper has the name of what it wraps.
        self._attributes = ModuleAttributes(innermost)
        self._restorable = {key: part for key, part in with_extra_state(module).items() if _overrides(part, "set")}
        self._listing = BufferListing(None, {}, {}, {}, are_local=True)
        self._children = Contents(part._modules for part in prefixes)

    def renewed(self) -> "ModuleState":
        """Itself, unless a submodule has joined or left, as when quantization-aware training adds its observers."""
        return ModuleState(self._root, self._excluded) if self._lazy or self._children.have_changed() else self

    def structure(self) -> ModuleStructure:
        return self.look()[0]

    def tensors(self) -> dict[str, Tensor]:
        """This rank's values of the buffers that a `Blank` stands for."""
        values = self._values()
        return dict(zip(self._listing.plain, self._plain_ones(values), strict=True))

    def look(self) -> tuple[ModuleStructure, list[Tensor], BufferListing]:
        """Returns the `structure`, the values of `tensors`, and the listing that has their names."""
        values = self._values()
        listing = self._listing
        buffers: dict[str, Any] = listing.blanks
        if listing.odd:
            buffers = buffers | {name: _described(values[position]) for name, position in listing.odd.items()}
        extra_states = self._restorable and {
            key: _copied(part.get_extra_state()) for key, part in self._restorable.items()
        }
        attributes = self._attributes.take()
        return ModuleStructure(buffers, extra_states, attributes), self._plain_ones(values) if values else [], listing

    def _values(self) -> list[Any]:
        """All entries of the tables. It brings the listing up to date, with no loop in Python if that still holds."""
        tables = self._tables if self._are_dicts else [dict(table.items()) for table in self._tables]
        filled = list(compress(count(), tables))
        if not filled and not self._listing.blanks and not self._listing.odd:
            return []
        tables = list(map(tables.__getitem__, filled))
        values = list(chain.from_iterable(map(dict.values, tables)))
        kinds = list(map(_KIND, filter(partial(is_not, None), values)))
        signature = filled, list(map(tuple, tables)), list(map(type, values)), kinds
        listing = self._listing
        if signature != listing.signature or any(map(is_plain, map(values.__getitem__, listing.odd.values()))):
            self._listing = self._list(filled, tables, signature)
        return values

    def _list(self, filled: list[int], tables: list[dict[str, Any]], signature: Any) -> BufferListing:
        entries = (
            (*self._prefixes[i], *entry) for i, table in zip(filled, tables, strict=True) for entry in table.items()
        )
        found = {
            prefix + key: (position, value)
            for position, (part, prefix, key, value) in enumerate(entries)
            if key not in part._non_persistent_buffers_set and prefix + key not in self._excluded
        }
        plain = {name: position for name, (position, value) in found.items() if is_plain(value)}
        odd = {name: position for name, (position, value) in found.items() if name not in plain and value is not None}
        blanks = {name: Blank.of(value) if name in plain else None for name, (_, value) in found.items()}
        return BufferListing(signature, blanks, plain, odd, all(local_values(v) is v for _, v in found.values()))

    def _plain_ones(self, values: list[Any]) -> list[Tensor]:
        plain = map(values.__getitem__, self._listing.plain.values())
        return list(map(attrgetter("data"), plain if self._listing.are_local else map(local_values, plain)))

    def rebuild(self, structure: ModuleStructure, device: torch.device | None = None) -> None:
        """Keeps the tensors that still fit. New ones lie on `device`, or where those that they stand for did."""
        reshaped: dict[nn.Module, str] = {}
        for name, (part, key, present) in self._buffers().items():
            saved = structure.buffers.get(name)
            if name not in structure.buffers and is_statistic(name):  # Pruning adds a hook too, which needs its mask.
                del part._buffers[key]
            elif (
                name not in structure.buffers or saved is present or (isinstance(saved, Blank) and saved.fits(present))
            ):
                continue
            else:
                part._buffers[key] = _made_like(saved, device)
            reshaped[part] = name.removesuffix(key)
        for name in structure.buffers.keys() - self._buffers().keys():
            path, _, key = name.rpartition(".")
            for part, prefix in self._prefixes:
                if prefix.removesuffix(".") == path and not hasattr(part, key):
                    part.register_buffer(key, _made_like(structure.buffers[name], device))
                    reshaped[part] = prefix
        for part, prefix in reshaped.items():
            structure.attributes.put_back(prefix, part)
        for key, state in structure.extra_states.items():
            if key in self._restorable:
                self._restorable[key].set_extra_state(copy.deepcopy(state))

    def _buffers(self) -> dict[str, tuple[nn.Module, str, Any]]:
        return {
            prefix + key: (part, key, value)
            for part, prefix in self._prefixes
            for key, value in part._buffers.items()
            if key not in part._non_persistent_buffers_set and prefix + key not in self._excluded
        }


def with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that have some, by the key that `state_dict` gives it."""
    parts = names.named_modules(module)
    return {f"{path}._extra_state".lstrip("."): part for path, part in parts if _overrides(part, "get")}


def _overrides(part: nn.Module, verb: str) -> bool:
    method = f"{verb}_extra_state"
    return getattr(type(part), method) is not getattr(nn.Module, method)


def _copied(state: Any) -> Any:
    """`deepcopy` refuses a tensor that is part of a graph."""
    return copy.deepcopy(tree_map_only(Tensor, Tensor.detach, state))


def _described(value: Tensor | None) -> Blank | Tensor | None:
    if value is None:
        return None
    if is_plain(value):
        return Blank.of(value)
    # An expanded tensor cannot be written to, so it needs no copy, which could be far larger than it is.
    return value if value.layout == torch.strided and not value.is_quantized else value.detach().clone()


def _made_like(saved: Blank | Tensor | None, device: torch.device | None) -> Tensor | None:
    if isinstance(saved, Blank):
        return torch.empty(saved.shape, dtype=saved.dtype, device=device or saved.device)
    kept: Any = _described(saved)
    return None if kept is None else kept.to(device or kept.device)
