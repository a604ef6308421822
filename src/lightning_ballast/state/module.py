"""What a model holds beside its parameters: buffers, and extra state."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.rules.buffers import is_statistic
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.state.parts import Rewindable, StateView
from lightning_ballast.state.running_values import RunningValues
from lightning_ballast.state.unsaved import NO_PART_OF_A_BUFFER, UnsavedCopy, is_plain_value, tables_of, unsaved_buffers
from lightning_ballast.strategy import ShardedModel
from lightning_ballast.strategy.caching import Contents
from lightning_ballast.strategy.large_buffers import LargeBuffers
from lightning_ballast.strategy.shard import TensorSpec, is_plain, local_values


class _Submodules:
    """A model's modules at one moment, each with the prefix of its keys."""

    def __init__(self, root: nn.Module) -> None:
        tables = tables_of(root)
        # A lazy module has no values to copy until its first forward.
        self.tables = [each for each in tables if not any(map(nn.parameter.is_lazy, each[1].buffers(recurse=False)))]
        self._has_lazy_ones = len(self.tables) < len(tables)
        self._children = Contents(part._modules for _, part, _ in tables)
        innermost = {prefix: part for _, part, prefix in self.tables}  # A wrapper has the name of what it wraps.
        self.attributes = {prefix: vars(part) for prefix, part in innermost.items() if not _is_torchs(part)}
        self.metrics = {prefix for prefix, part in innermost.items() if isinstance(part, Metric)}
        self.with_extra_state = {key: part for key, part in with_extra_state(root).items() if _overrides(part, "set")}
        self._sizes: list[int] | None = None

    def are_outdated(self) -> bool:
        """Whether a submodule has joined or left, as when quantization-aware training adds its observers."""
        return self._has_lazy_ones or self._children.have_changed()

    def attribute_slots(self) -> list[tuple[str, dict[str, Any], str]]:
        """Lists the attributes. One flat list is far cheaper to read in each step than each module's `__dict__`."""
        if (sizes := [len(table) for table in self.attributes.values()]) != self._sizes:
            self._sizes, tables = sizes, self.attributes.items()
            self._slots = [(path, table, key) for path, table in tables for key in table.keys() - NO_PART_OF_A_BUFFER]
        return self._slots


@dataclass(frozen=True)
class ModuleMark:
    """A copy of all but the values of the plain buffers that a `state_dict` holds."""

    modules: _Submodules
    buffers: dict[str, TensorSpec | Tensor | None]
    """A tensor that cannot be filled in place, such as a sparse or an expanded one, stands here itself."""
    extra_states: dict[str, Any]
    slots: list[tuple[str, dict[str, Any], str]]
    attributes: list[Any]
    """The values in the `slots`. A cache that grows keeps its length in one, which must go back with it."""
    unsaved: UnsavedCopy | None

    def attributes_of(self, prefix: str) -> dict[str, Any]:
        pairs = zip(self.slots, self.attributes, strict=True)
        return {key: value for (own, _, key), value in pairs if own == prefix and value is not ...}


class ModuleState(Rewindable):
    """The buffers and the extra state. Any forward may add a buffer, remove one or change its shape.

    No buffer counts as replicated, since the ranks may have their own values, as with BatchNorm.
    """

    def __init__(
        self, module: nn.Module, excluded: Collection[str] = (), large_buffers: LargeBuffers | None = None
    ) -> None:
        """With `large_buffers` to keep their copies in, it also covers the buffers that have `persistent=False`."""
        self._root, self._excluded, self._modules = module, excluded, _Submodules(module)
        self._large_buffers, self._excluded_modules = large_buffers, _wholly_among(excluded, module)
        self._kinds: list[Any] = []
        self._specs: dict[str, TensorSpec] = {}
        """Those of the plain buffers. It is the same object for as long as they stay the same."""

    @override
    def mark(self) -> ModuleMark:
        return self.view().mark

    @override
    def rewind(self, mark: ModuleMark) -> None:
        self._modules = mark.modules  # A module that has joined since keeps its buffers.
        self.rebuild(mark)
        if mark.unsaved is not None:
            for prefix in mark.unsaved.put_back(mark.modules.tables, self._unsaved()) & mark.modules.attributes.keys():
                _put_attributes_back(mark, prefix, mark.modules.attributes[prefix])

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        return {name: local_values(value).data for name, value in self._buffers().items() if is_plain(value)}

    @override
    def view(self) -> StateView:
        return self.view_with(None if self._large_buffers is None else UnsavedCopy(self._large_buffers), exact=True)

    def view_with(self, unsaved: UnsavedCopy | None, *, exact: bool) -> StateView:
        """It runs in each step, so it sorts the buffers only when their kinds have changed."""
        if self._modules.are_outdated():
            self._modules = _Submodules(self._root)
        modules, buffers = self._modules, self._buffers()
        kinds = [
            name if each is None else (name, type(each), each.shape, each.dtype, each.device, each.layout)
            for name, each in buffers.items()
        ]
        others = {} if len(buffers) == len(self._specs) else {n: v for n, v in buffers.items() if n not in self._specs}
        if kinds != self._kinds or any(is_plain(each) for each in others.values()):
            self._kinds = kinds
            self._specs = {name: TensorSpec.of(each) for name, each in buffers.items() if is_plain(each)}
            others = {name: each for name, each in buffers.items() if name not in self._specs}
        described: dict[str, Any] = self._specs | {name: _kept_whole(each) for name, each in others.items()}
        extra_states = {key: _copied(part.get_extra_state()) for key, part in modules.with_extra_state.items()}
        slots = modules.attribute_slots()
        if unsaved is not None:
            unsaved.take(self._unsaved(), exact=exact)
        attributes = [table.get(key, ...) for _, table, key in slots]
        mark = ModuleMark(modules, described, extra_states, slots, attributes, unsaved)
        return StateView(mark, {name: local_values(buffers[name]) for name in self._specs}, self._specs)

    def rebuild(self, mark: ModuleMark, device: torch.device | None = None) -> None:
        """Gives this model a mark's structure. Tensors that fit stay, and new ones lie on `device` if given."""
        present, reshaped = self._buffers(), {}
        for table, part, prefix in self._modules.tables:
            for key in [key for key, _ in table.items() if prefix + key in present]:
                saved, value = mark.buffers.get(name := prefix + key), present[name]
                if name not in mark.buffers:
                    if not is_statistic(name):  # Pruning adds a hook too, which needs its mask.
                        continue
                    del table[key]
                elif saved is value or (isinstance(saved, TensorSpec) and saved.fits(value)):
                    continue
                else:
                    table[key] = _made_like(saved, device)
                reshaped[part] = prefix
        for name in [name for name in mark.buffers if name not in present]:
            path, _, key = name.rpartition(".")
            for _, part, prefix in self._modules.tables:
                if prefix.removesuffix(".") == path and not hasattr(part, key):
                    part.register_buffer(key, _made_like(mark.buffers[name], device))
                    reshaped[part] = prefix
        for part, prefix in reshaped.items():
            if prefix in mark.modules.attributes:
                _put_attributes_back(mark, prefix, vars(part))
        self.load({}, copy.deepcopy(mark.extra_states))

    def load(self, buffers: Mapping[str, Tensor], extra_states: Mapping[str, Any]) -> None:
        """Takes saved values. It passes over those that have no place in the model, or one of another shape."""
        for name, live in self.large_tensors().items() if buffers else ():
            if name in buffers and live.shape == buffers[name].shape:
                live.copy_(buffers[name])
        for key, part in self._modules.with_extra_state.items():
            if key in extra_states:
                part.set_extra_state(extra_states[key])

    def _unsaved(self) -> dict[str, Any]:
        buffers, excluded = unsaved_buffers(self._modules.tables), self._excluded_modules
        return (
            {n: each for n, each in buffers.items() if excluded.isdisjoint(names.paths_to(n))} if excluded else buffers
        )

    def _buffers(self) -> dict[str, Any]:
        buffers = {
            prefix + key: value
            for table, part, prefix in self._modules.tables
            if table
            for key, value in table.items()
            if key not in part._non_persistent_buffers_set
        }
        return (
            {name: each for name, each in buffers.items() if name not in self._excluded} if self._excluded else buffers
        )


class ForwardState:
    """A copy of the `ModuleState`, which is all that a forward may change. It is cheap enough to take in each step."""

    def __init__(self, model: ShardedModel) -> None:
        self._state, self._large_buffers = ModuleState(model.module), model.large_buffers
        self._mark: ModuleMark | None = None
        self._specs, self._copies = None, Copies({}, self._large_buffers)
        self._unsaved, self._running = UnsavedCopy(self._large_buffers), RunningValues()

    @property
    def structure(self) -> object:
        """It is another object after a `take` that has found other submodules."""
        return self._state._modules

    @property
    def unsaved_buffers(self) -> dict[str, Tensor | None]:
        return self._unsaved.values()

    def attributes_of(self, prefix: str) -> dict[str, Any]:
        return {} if self._mark is None else self._mark.attributes_of(prefix)

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self._copies.values

    @property
    def extra_states(self) -> dict[str, Any]:
        return {} if self._mark is None else self._mark.extra_states

    def take(self, *, exact: bool = False) -> None:
        """With `exact`, it also reads the large buffers that no `state_dict` holds, to find writes through `.data`."""
        self.forget()
        self._mark, buffers, specs = self._state.view_with(self._unsaved, exact=exact)
        if specs is not self._specs:
            self._specs, self._copies = specs, Copies(buffers, self._large_buffers)
        elif buffers:
            self._copies.renew(buffers)

    def take_for_a_skip(self) -> None:
        """It also copies the running values, but for those of the metrics, which `Tallies` has."""
        self.take()
        assert self._mark is not None
        self._running.take(self._mark.slots, self._mark.attributes, but=self._mark.modules.metrics)

    def put_back(self) -> None:
        if self._mark is not None:
            self._state.rewind(self._mark)
            self._copies.put_back(self._state.large_tensors())
            self._running.put_back()

    def forget(self) -> None:
        """Drops the copy. If it is still held, the next copy of a large buffer has to move it to the host."""
        self._mark = None
        self._copies.release_large()
        self._unsaved.release_large()
        self._running.forget()


def with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that have extra state, by the key that `state_dict` gives it."""
    parts = names.named_modules(module)
    return {f"{path}._extra_state".lstrip("."): part for path, part in parts if _overrides(part, "get")}


def sparse_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The persistent buffers that are not dense, and so are no adapter's shards, by name."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, part in names.named_modules(module)
        for name, buffer in part._buffers.items()
        if buffer is not None and buffer.layout != torch.strided and name not in part._non_persistent_buffers_set
    }


def _wholly_among(tensors: Collection[str], root: nn.Module) -> set[str]:
    """The modules that have some of these tensors, and no other that a `state_dict` holds."""
    if not tensors:
        return set()
    unsaved = unsaved_buffers(tables_of(root))
    held = {names.clean(name) for name, _ in (*root.named_parameters(), *root.named_buffers())} - unsaved.keys()
    others = {path for name in held.difference(tensors) for path in names.paths_to(name)}
    return {path for name in tensors for path in names.paths_to(name)} - others


def _overrides(part: nn.Module, verb: str) -> bool:
    method = f"{verb}_extra_state"
    return getattr(type(part), method) is not getattr(nn.Module, method)


def _is_torchs(module: nn.Module) -> bool:
    """Whether it is one of torch's layers, which keep nothing about a buffer in an attribute.

    `parametrize` puts a class of torch's on top of any other, so all its classes count. A buffer that is not saved
    is the user's, and so may be an attribute that tells of it.
    """
    if module._non_persistent_buffers_set:
        return False
    return all(each.__module__.startswith("torch.nn.") for each in type(module).__mro__[:-1])


def _put_attributes_back(mark: ModuleMark, prefix: str, table: dict[str, Any]) -> None:
    """Restores a module's plain values, and none of its other attributes."""
    earlier = mark.attributes_of(prefix)
    for key in [key for key in table.keys() - earlier.keys() - NO_PART_OF_A_BUFFER if is_plain_value(table[key])]:
        del table[key]
    table.update({key: value for key, value in earlier.items() if is_plain_value(value)})


def _copied(state: Any) -> Any:
    """A deep copy. `deepcopy` alone refuses a tensor that is part of a graph."""
    return copy.deepcopy(tree_map_only(Tensor, Tensor.detach, state))


def _kept_whole(value: Tensor | None) -> Tensor | None:
    """A clone, but for an expanded tensor. That cannot be written to, and its copy could be far larger than it is."""
    is_expanded = value is not None and value.layout == torch.strided and not value.is_quantized
    return value if value is None or is_expanded else value.detach().clone()


def _made_like(saved: TensorSpec | Tensor | None, device: torch.device | None) -> Tensor | None:
    if isinstance(saved, TensorSpec):
        return torch.empty(saved.shape, dtype=saved.dtype, device=device or saved.device)
    return None if (kept := _kept_whole(saved)) is None else kept.to(device or kept.device)
