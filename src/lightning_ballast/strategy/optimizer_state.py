"""All that an optimizer's steps change in it, wherever the engine keeps that. Never what a scheduler sets."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.strategy.blanks import Blank, local_values
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.layout import Layout
from lightning_ballast.strategy.optimizers import is_well_known, with_wrapped
from lightning_ballast.strategy.shard import Shard
from lightning_ballast.strategy.state_entries import Entries, Listing, Stepped

_ABSENT = object()


@dataclass(frozen=True)
class _Structure:
    by_tensor: Callable[[], dict[int, dict[str, Any]]]
    other_entries: dict[Any, Any]
    """What `optimizer.state` holds under keys that are no tensors."""
    attributes: dict[str, Any]
    tables: dict[str, Any]
    groups: list[dict[str, Any]]


OptimizerStructures = dict[int, _Structure]


@dataclass
class _Habits:
    """What one optimizer's steps have been seen to write to. A scheduler writes between the steps."""

    number: int
    attributes: set[str] = field(default_factory=set)
    group_keys: set[str] = field(default_factory=set)
    first_groups: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Each group's values before its first step, for a group that is added after a copy was made."""
    listing: Listing | None = None


class OptimizerState:
    """To copy it, keep the `structure` and the `shards`' values. To restore it, `rebuild`, and fill the shards."""

    def __init__(
        self, optimizers: Callable[[], list[Optimizer]], stepped: Callable[[Optimizer], list[Stepped]], group: Group
    ) -> None:
        self._optimizers, self._stepped, self._group = optimizers, stepped, group
        self._habits: WeakKeyDictionary[Optimizer, _Habits] = WeakKeyDictionary()
        self._numbers = itertools.count()

    def numbers(self) -> dict[int, Optimizer]:
        """The present optimizers and those that they wrap, each under a number that is never used again."""
        members = [member for optimizer in self._optimizers() for member in with_wrapped(optimizer)]
        for member in members:
            if member not in self._habits:
                self._habits[member] = _Habits(next(self._numbers))
        return {self._habits[member].number: member for member in members}

    def structure(self, numbers: Collection[int] | None = None) -> OptimizerStructures:
        """Which tensors these optimizers have, or all of them, and a copy of all else, such as step counts."""
        return self.look(numbers)[0]

    def look(self, numbers: Collection[int] | None) -> tuple[OptimizerStructures, list[Tensor], list[Listing]]:
        """Returns the `structure`, the values of the `shards`, and listings that last while the shards are alike."""
        structures, tensors, listings = {}, [], []
        for number, (optimizer, state) in self._chosen(numbers).items():
            listing = self._listing_for(optimizer, entries := Entries.of(state))
            structures[number] = _structure_of(optimizer, state, listing, entries)
            tensors += listing.bulky_values(entries)
            listings.append(listing)
        return structures, tensors, listings

    def shards(self, numbers: Collection[int] | None = None) -> dict[str, Shard]:
        """The layout of one that is not replicated says no more than that."""
        shards = {}
        for number, (optimizer, state) in self._chosen(numbers).items():
            listing = self._listing_for(optimizer, entries := Entries.of(state))
            places = [listing.places[position] for position in listing.blanks]
            places += [(id(each.tensor), "") for each in listing.outside_the_model]
            for (owner, name), value in zip(places, listing.bulky_values(entries), strict=True):
                is_replicated = listing.stepped[owner].replicated
                layout = Layout.whole(value.shape, self._group) if is_replicated else Layout.private(value.shape)
                shards[f"{number}/{owner}/{name}"] = Shard(name, layout, partial(local_values, value))
        return shards

    def rebuild(self, structures: OptimizerStructures) -> None:
        """Keeps the tensors that still fit, and removes state that came later. It passes over a replaced optimizer."""
        for number, (optimizer, state) in self._chosen(structures).items():
            saved, habits, tensors = structures[number], self._habits[optimizer], self._tensors_of(optimizer)
            by_tensor = saved.by_tensor()
            for key, tensor in tensors.items():
                present = state.pop(tensor, {})
                if key in by_tensor:
                    state[tensor] = {
                        name: _filled_later(value, present.get(name), tensor)
                        if isinstance(value, Blank)
                        else _copy(value, tensors)
                        for name, value in by_tensor[key].items()
                    }
            for key in [key for key in state if not isinstance(key, Tensor)]:
                del state[key]
            state.update(_copy(saved.other_entries, tensors))
            _restore(vars(optimizer), saved.attributes, habits.attributes, tensors)
            for name, table in _tables(optimizer).items():
                table.clear()
                table.update(_copy(saved.tables.get(name, {}), tensors))
            for index, group in enumerate(optimizer.param_groups):
                values = saved.groups[index] if index < len(saved.groups) else habits.first_groups.get(id(group), group)
                _restore(group, values, habits.group_keys, tensors)

    @contextmanager
    def watching(self, optimizer: Optimizer) -> Iterator[None]:
        """Goes around a step, to tell the optimizer's own values from those of a scheduler."""
        tables = []
        for member in with_wrapped(optimizer):
            if (habits := self._habits.get(member)) is not None and not is_well_known(member):
                tables.append((vars(member), habits.attributes))
                for group in member.param_groups:
                    tables.append((group, habits.group_keys))
                    if id(group) not in habits.first_groups:
                        habits.first_groups[id(group)] = _copy(_settings(group), self._tensors_of(member))
        before = [{key: _stamp(value) for key, value in table.items()} for table, _ in tables]
        yield
        for (table, written), stamps in zip(tables, before, strict=True):
            written.update(key for key, value in table.items() if stamps.get(key, _ABSENT) != _stamp(value))
            written.discard("params")

    def _chosen(self, numbers: Collection[int] | None) -> dict[int, tuple[Optimizer, dict[Any, Any]]]:
        """Each with its `state`. Where a wrapper shares that with the optimizer inside it, the inner one has it."""
        present = self.numbers()
        holders = {id(optimizer.state): optimizer for optimizer in present.values()}
        return {
            number: (optimizer, optimizer.state if holders.get(id(optimizer.state), optimizer) is optimizer else {})
            for number, optimizer in present.items()
            if numbers is None or number in numbers
        }

    def _tensors_of(self, optimizer: Optimizer) -> dict[int, Tensor]:
        return {id(stepped.tensor): stepped.tensor for stepped in self._stepped(optimizer)}

    def _listing_for(self, optimizer: Optimizer, entries: Entries) -> Listing:
        habits = self._habits[optimizer]
        held = [*map(id, itertools.chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))]
        if habits.listing is None or not habits.listing.fits(entries, held):
            habits.listing = Listing(entries, self._stepped(optimizer), held)
        return habits.listing


def _structure_of(optimizer: Optimizer, state: dict[Any, Any], listing: Listing, entries: Entries) -> _Structure:
    copy_of = partial(_copy, tensors=listing.tensors)
    has_others = len(state) > len(entries.owners)
    other_entries = {key: value for key, value in state.items() if not isinstance(key, Tensor)} if has_others else {}
    attributes = {name: value if _is_scalar(value) else ... for name, value in vars(optimizer).items()}
    groups = list(map(_settings, optimizer.param_groups))
    rest = map(copy_of, (other_entries, attributes, _tables(optimizer), groups))
    return _Structure(listing.copy_small(entries, copy_of), *rest)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _tables(optimizer: Optimizer) -> dict[str, dict[Any, Any]]:
    """The dicts in which an optimizer with a `state_dict` of its own keeps further state."""
    if is_well_known(optimizer) or type(optimizer).state_dict is Optimizer.state_dict:
        return {}
    found = {name: value for name, value in vars(optimizer).items() if type(value) is dict}
    return {name: table for name, table in found.items() if name != "defaults" and table is not optimizer.state}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _stamp(value: Any) -> Any:
    """It changes when the value does, and taking it does not wait for the device."""
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, list | tuple | deque) and len(value) < 100:
        return list(map(_stamp, value))
    return value if isinstance(value, int | float | str) else id(value)


def _restore(table: dict[str, Any], saved: dict[str, Any], keys: set[str], tensors: dict[int, Tensor]) -> None:
    """An ellipsis in `saved` stands for an object that was not copied."""
    for key in keys:
        if key not in saved:
            table.pop(key, None)
        elif saved[key] is not ...:
            table[key] = _copy(saved[key], tensors)


def _filled_later(saved: Blank, present: Any, stepped: Tensor) -> Tensor:
    if saved.fits(present):
        return present
    if saved.shape == stepped.shape:  # It is then sharded like that tensor too.
        return torch.empty_like(stepped, dtype=saved.dtype, device=saved.device)
    return torch.empty(saved.shape, dtype=saved.dtype, device=saved.device)


def _copy(value: Any, tensors: dict[int, Tensor]) -> Any:
    """A reference to one of the `tensors` that are stepped stays a reference."""
    if isinstance(value, Tensor):
        return value if id(value) in tensors else value.detach().clone()
    if type(value) is dict:
        return {key: _copy(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, tensors) for item in value)
    return value if _is_scalar(value) or callable(value) else copy.deepcopy(value, dict(tensors))
