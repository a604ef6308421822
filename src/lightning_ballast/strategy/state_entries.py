"""Sorts the entries of an optimizer's `state` once, so that a later copy needs no loop over them in Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ballast.strategy.blanks import Blank, is_plain, kinds_of, local_values, sizes_and_dtypes


@dataclass(frozen=True)
class Stepped:
    """What an optimizer steps, whether or not that has state yet: a parameter, its master or a flat partition."""

    tensor: Tensor
    replicated: bool
    """Whether its state is the same on all ranks."""
    is_in_model: bool = True
    """If not, as with a wrapper's own masters, its values count as the optimizer's state."""


class Entries(NamedTuple):
    """A `state` at one moment."""

    owners: list[int]
    """The ids of the tensors that have state."""
    fields: list[tuple[str, ...]]
    values: list[Any]
    """All fields of all of them, end to end."""

    @classmethod
    def of(cls, state: Mapping[Any, Any]) -> "Entries":
        are_tensors = list(map(isinstance, state, repeat(Tensor)))
        tables = list(compress(state.values(), are_tensors))
        values = list(chain.from_iterable(map(methodcaller("values"), tables)))
        return cls(list(map(id, compress(state, are_tensors))), list(map(tuple, tables)), values)


class Listing:
    """Which entries are bulky, and how to copy the others. It holds none of them, since some optimizers replace all."""

    def __init__(self, entries: Entries, stepped: list[Stepped], held: list[int]) -> None:
        """`held` are the ids of what the optimizer's groups hold."""
        self.stepped = {id(each.tensor): each for each in stepped}
        self.tensors = {key: each.tensor for key, each in self.stepped.items()}
        self.places = [
            (owner, name) for owner, names in zip(entries.owners, entries.fields, strict=True) for name in names
        ]
        self.blanks: dict[int, Blank] = {}
        self._scalars: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        self._numbers: list[int] = []
        self._others: list[int] = []
        # The ranks share the blanks out by their order. That of `state` differs, if one rank has looked an entry up.
        order = {owner: index for index, owner in enumerate(self.stepped)}
        known = [(order[owner], position) for position, (owner, _) in enumerate(self.places) if owner in order]
        for _, position in sorted(known):
            value = entries.values[position]
            if is_bulky(value):
                self.blanks[position] = Blank.of(value)
            elif type(value) is Tensor and is_plain(value) and id(value) not in self.stepped:
                self._scalars.setdefault((value.device, value.dtype), []).append(position)
            else:
                (self._numbers if value is None or isinstance(value, int | float) else self._others).append(position)
        self.outside_the_model = [each for each in stepped if not each.is_in_model and is_bulky(each.tensor)]
        self._are_local = all(local_values(entries.values[each]) is entries.values[each] for each in self.blanks)
        self._outline = entries.owners, entries.fields, list(map(type, entries.values)), held
        self._are_tensors = list(map(isinstance, entries.values, repeat(Tensor)))
        tensors = list(compress(entries.values, self._are_tensors))
        self._kinds, self._identities = kinds_of(tensors), _identities(tensors)

    def fits(self, entries: Entries, held: list[int]) -> bool:
        """Reading the shapes takes half as long as copying small tensors does, so only new tensors are asked."""
        if (entries.owners, entries.fields, list(map(type, entries.values)), held) != self._outline:
            return False
        tensors = list(compress(entries.values, self._are_tensors))
        return _identities(tensors) == self._identities or kinds_of(tensors) == self._kinds

    def bulky_values(self, entries: Entries) -> list[Tensor]:
        """This rank's values of the `blanks`, and then those of what is stepped `outside_the_model`."""
        values = map(entries.values.__getitem__, self.blanks)
        outside = [local_values(each.tensor) for each in self.outside_the_model]
        return [*(values if self._are_local else map(local_values, values)), *outside]

    def copy_small(self, entries: Entries, copy: Callable[[Any], Any]) -> Callable[[], dict[int, dict[str, Any]]]:
        """Copies all but the bulky values. The result lays them out by tensor, with a `Blank` for each bulky one."""
        value_at = entries.values.__getitem__
        vectors = [_copy_scalars(list(map(value_at, positions))) for positions in self._scalars.values()]
        numbers, others = list(map(value_at, self._numbers)), list(map(copy, map(value_at, self._others)))

        def by_tensor() -> dict[int, dict[str, Any]]:
            positions = chain(self._numbers, self._others, *self._scalars.values())
            copies = chain(numbers, others, *(vector() for vector in vectors))
            values = self.blanks | dict(zip(positions, copies, strict=True))
            tables: dict[int, dict[str, Any]] = {}
            for position in sorted(values):
                owner, name = self.places[position]
                tables.setdefault(owner, {})[name] = values[position]
            return tables

        return by_tensor


def _identities(tensors: list[Tensor]) -> object:
    return list(map(id, tensors)), sizes_and_dtypes(tensors)


def _copy_scalars(scalars: list[Tensor]) -> Callable[[], Tensor]:
    """They are of one kind, and the result gives them as a vector. On the host, reading them beats stacking them."""
    if scalars[0].is_cpu:
        return partial(torch.tensor, list(map(Tensor.item, scalars)), dtype=scalars[0].dtype, device="cpu")
    return torch.stack(scalars).detach


def is_bulky(value: Any) -> bool:
    return is_plain(value) and value.ndim > 0
