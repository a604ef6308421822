"""All that an optimizer's steps change in it, wherever the engine keeps that. Never what a scheduler sets."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.state.parts import Rewindable, StateView, kinds_of
from lightning_ballast.strategy.optimizers import is_well_known
from lightning_ballast.strategy.shard import TensorSpec, is_bulky, is_plain, local_values
from lightning_ballast.strategy.updates import Stepped, Updates

_ABSENT = object()


class _Listing:
    """Sorts the entries of a `state`, which it knows by their positions when all are laid end to end.

    It holds none of them, since some optimizers replace all in each step. Without it, a snapshot of many small tensors
    would take twice as long.
    """

    def __init__(self, tables: dict[int, dict[str, Any]], values: list[Any], stepped: list[Stepped]) -> None:
        self.stepped = {id(each.tensor): each for each in stepped}
        self.tensors = {owner: each.tensor for owner, each in self.stepped.items()}
        self.outside_the_model = {
            f"{owner}/": each.tensor
            for owner, each in self.stepped.items()
            if not each.is_in_model and is_bulky(each.tensor)
        }
        self.places = [(owner, name) for owner, fields in tables.items() for name in fields]
        self.specs: dict[int, TensorSpec] = {}
        self.scalars: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        self.others: list[int] = []
        # The ranks share large values out by their order. That of `state` differs, if one rank has looked an entry up.
        order = {owner: index for index, owner in enumerate(self.stepped)}
        for _, position in sorted((order[owner], at) for at, (owner, _) in enumerate(self.places) if owner in order):
            if is_bulky(value := values[position]):
                self.specs[position] = TensorSpec.of(value)
            elif type(value) is Tensor and is_plain(value) and id(value) not in self.tensors:
                self.scalars.setdefault((value.device, value.dtype), []).append(position)
            else:
                self.others.append(position)
        self.large = {"{}/{}".format(*self.places[position]): position for position in self.specs}

    def large_tensors(self, values: list[Any]) -> dict[str, Tensor]:
        found = {key: local_values(values[position]) for key, position in self.large.items()}
        return found | {key: local_values(tensor) for key, tensor in self.outside_the_model.items()}


@dataclass(frozen=True)
class OptimizerMark:
    """A copy of all of an optimizer's state but its large tensors."""

    listing: _Listing
    scalars: list[Tensor]
    """A vector for each kind. Step counts may lie on the device, where one kernel then copies all of them."""
    others: list[Any]
    other_entries: dict[Any, Any]
    """What `optimizer.state` holds under keys that are no tensors."""
    attributes: dict[str, Any]
    tables: dict[str, Any]
    groups: list[dict[str, Any]]


class OptimizerState(Rewindable):
    """The state of one of the `Updates.optimizers`. Once the run has replaced that, this part is empty."""

    def __init__(self, updates: Updates, optimizer: Optimizer) -> None:
        self._updates, self._reference = updates, weakref.ref(optimizer)
        self._written_attributes: set[str] = set()
        self._written_settings: set[str] = set()
        """What its steps have been seen to write to. A scheduler writes between the steps."""
        self._first_settings: dict[int, dict[str, Any]] = {}
        """Each group's values before its first step, for a group that is added after a mark was made."""
        self._outline: list[Any] = []
        if not is_well_known(optimizer):
            updates.watchers[optimizer] = self._watching

    @override
    def mark(self) -> OptimizerMark | None:
        return self.view().mark

    @override
    def view(self) -> StateView:
        if (optimizer := self._optimizer()) is None:
            return StateView(None, {}, None)
        (listing, values), state = self._entries(optimizer), self._own_state(optimizer)
        scalars = [torch.stack([values[at] for at in positions]).detach() for positions in listing.scalars.values()]
        other_entries = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        attributes = {name: value if _is_scalar(value) else ... for name, value in vars(optimizer).items()}
        groups = [_settings(group) for group in optimizer.param_groups]
        rest = [values[position] for position in listing.others], other_entries, attributes, _tables(optimizer), groups
        mark = OptimizerMark(listing, scalars, *_copy(rest, listing.tensors))
        return StateView(mark, listing.large_tensors(values), [listing, kinds_of(listing.outside_the_model.values())])

    @override
    def rewind(self, mark: OptimizerMark | None) -> None:
        """Keeps the tensors that still fit, and removes state that came later."""
        if mark is None or (optimizer := self._optimizer()) is None:
            return
        state, tensors, by_tensor = self._own_state(optimizer), self._tensors_of(optimizer), _by_tensor(mark)
        for key, tensor in tensors.items():
            present = state.pop(tensor, {})
            if key in by_tensor:
                state[tensor] = {
                    name: _filled_later(value, present.get(name), tensor)
                    if isinstance(value, TensorSpec)
                    else _copy(value, tensors)
                    for name, value in by_tensor[key].items()
                }
        for key in [key for key in state if not isinstance(key, Tensor)]:
            del state[key]
        state.update(_copy(mark.other_entries, tensors))
        _restore(vars(optimizer), mark.attributes, self._written_attributes, tensors)
        for name, table in _tables(optimizer).items():
            table.clear()
            table.update(_copy(mark.tables.get(name, {}), tensors))
        for index, group in enumerate(optimizer.param_groups):
            values = mark.groups[index] if index < len(mark.groups) else self._first_settings.get(id(group), group)
            _restore(group, values, self._written_settings, tensors)

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        return self.view().tensors

    @override
    def replicated_tensors(self) -> list[str]:
        if (optimizer := self._optimizer()) is None:
            return []
        listing, _ = self._entries(optimizer)
        return [
            key for key, position in listing.large.items() if listing.stepped[listing.places[position][0]].replicated
        ]

    def _entries(self, optimizer: Optimizer) -> tuple[_Listing, list[Any]]:
        """The values in the state of all tensors, end to end, and their listing."""
        tables = {id(key): fields for key, fields in self._own_state(optimizer).items() if isinstance(key, Tensor)}
        values = [value for fields in tables.values() for value in fields.values()]
        outline = [
            [id(tensor) for group in optimizer.param_groups for tensor in group["params"]],
            list(tables),
            [name for fields in tables.values() for name in (*fields, None)],
            [type(value) for value in values],
            kinds_of([value for value in values if isinstance(value, Tensor)]),
        ]
        if outline != self._outline:
            self._outline, self._listing = outline, _Listing(tables, values, self._updates.stepped_by(optimizer))
        return self._listing, values

    @contextmanager
    def _watching(self, optimizer: Optimizer) -> Iterator[None]:
        """Goes around a step, to tell the optimizer's own values from those of a scheduler."""
        tables = [(vars(optimizer), self._written_attributes)]
        for group in optimizer.param_groups:
            tables.append((group, self._written_settings))
            if id(group) not in self._first_settings:
                self._first_settings[id(group)] = _copy(_settings(group), self._tensors_of(optimizer))
        before = [{key: _stamp(value) for key, value in table.items()} for table, _ in tables]
        yield
        for (table, written), stamps in zip(tables, before, strict=True):
            written.update(key for key, value in table.items() if stamps.get(key, _ABSENT) != _stamp(value))
            written.discard("params")

    def _optimizer(self) -> Optimizer | None:
        optimizer = self._reference()
        return optimizer if optimizer in self._updates.optimizers() else None

    def _own_state(self, optimizer: Optimizer) -> dict[Any, Any]:
        """Its `state`, or nothing if it is a wrapper that shares that with the optimizer inside it."""
        holders = {id(each.state): each for each in self._updates.optimizers()}
        return optimizer.state if holders.get(id(optimizer.state), optimizer) is optimizer else {}

    def _tensors_of(self, optimizer: Optimizer) -> dict[int, Tensor]:
        return {id(stepped.tensor): stepped.tensor for stepped in self._updates.stepped_by(optimizer)}


@dataclass(frozen=True)
class StepHistory(Rewindable):
    """The steps that each parameter has missed. Rewind it after the optimizers, whose state it may pad."""

    updates: Updates

    @override
    def mark(self) -> dict[str, Any]:
        return self.updates.step_history()

    @override
    def rewind(self, mark: dict[str, Any]) -> None:
        self.updates.load_step_history(mark)


def _by_tensor(mark: OptimizerMark) -> dict[int, dict[str, Any]]:
    """The state of each tensor that is stepped, by its id. A `TensorSpec` stands for each large value."""
    listing = mark.listing
    values: dict[int, Any] = listing.specs | dict(zip(listing.others, mark.others, strict=True))
    for positions, vector in zip(listing.scalars.values(), mark.scalars, strict=True):
        values.update(zip(positions, vector, strict=True))
    tables: dict[int, dict[str, Any]] = {}
    for position in sorted(values):
        owner, name = listing.places[position]
        tables.setdefault(owner, {})[name] = values[position]
    return tables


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
    """A token that changes when the value does. Taking it does not wait for the device."""
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, list | tuple | deque) and len(value) < 100:
        return [_stamp(item) for item in value]
    return value if isinstance(value, int | float | str) else id(value)


def _restore(table: dict[str, Any], saved: dict[str, Any], keys: set[str], tensors: dict[int, Tensor]) -> None:
    """Puts these keys back as they were. An ellipsis in `saved` stands for an object that was not copied."""
    for key in keys:
        if key not in saved:
            table.pop(key, None)
        elif saved[key] is not ...:
            table[key] = _copy(saved[key], tensors)


def _filled_later(saved: TensorSpec, present: Any, stepped: Tensor) -> Tensor:
    if saved.fits(present):
        return present
    if saved.shape == stepped.shape:  # It is then sharded like that tensor too.
        return torch.empty_like(stepped, dtype=saved.dtype, device=saved.device)
    return torch.empty(saved.shape, dtype=saved.dtype, device=saved.device)


def _copy(value: Any, tensors: dict[int, Tensor]) -> Any:
    """A deep copy, in which a reference to one of the `tensors` that are stepped stays a reference."""
    if isinstance(value, Tensor):
        return value if id(value) in tensors else value.detach().clone()
    if type(value) is dict:
        return {key: _copy(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, tensors) for item in value)
    return value if _is_scalar(value) or callable(value) else copy.deepcopy(value, dict(tensors))
