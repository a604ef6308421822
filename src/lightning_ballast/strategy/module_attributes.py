"""Copies the modules' own attributes. A cache that grows keeps its length in one, which must go back with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch import nn

_NO_PART_OF_A_BUFFER = {*vars(nn.Module()), "_current_fx_name", "_trainer"}


@dataclass(frozen=True)
class AttributeValues:
    places: Mapping[str, Mapping[str, int]]
    """For each module's prefix, where its attributes stand in `values`."""
    values: list[Any]

    def put_back(self, prefix: str, module: nn.Module) -> None:
        """Only plain numbers and tuples go back."""
        if prefix not in self.places:
            return
        earlier, now = {key: self.values[place] for key, place in self.places[prefix].items()}, vars(module)
        for key in [key for key in now.keys() - earlier.keys() - _NO_PART_OF_A_BUFFER if _is_simple(now[key])]:
            del now[key]
        now.update({key: value for key, value in earlier.items() if _is_simple(value)})


class ModuleAttributes:
    """One flat list is far cheaper to make at each step than a copy of each module's `__dict__` is."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        own = {prefix: part for prefix, part in modules.items() if not _is_torchs(part)}
        self._prefixes, self._tables = list(own), list(map(vars, own.values()))
        self._sizes: list[int] | None = None

    def take(self) -> AttributeValues:
        if (sizes := list(map(len, self._tables))) != self._sizes:
            self._sizes = sizes
            self._find_places()
        return AttributeValues(self._places, list(map(dict.get, self._holders, self._keys, repeat(...))))

    def _find_places(self) -> None:
        self._places: dict[str, dict[str, int]] = {}
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        for prefix, table in zip(self._prefixes, self._tables, strict=True):
            keys = table.keys() - _NO_PART_OF_A_BUFFER
            self._places[prefix] = {key: place for place, key in enumerate(keys, len(self._keys))}
            self._holders += [table] * len(keys)
            self._keys += keys


def _is_torchs(module: nn.Module) -> bool:
    """Those keep nothing about a buffer in an attribute. `parametrize` puts a class of torch's on top of any other."""
    return all(each.__module__.startswith("torch.nn.") for each in type(module).__mro__[:-1])


def _is_simple(value: Any) -> bool:
    return isinstance(value, int | float | tuple | None)
