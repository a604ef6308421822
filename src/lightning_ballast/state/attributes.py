"""What a model keeps in its attributes: metrics, counters, caches and buffers."""

import io
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from inspect import getattr_static, isroutine, unwrap
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from lightning_ballast.state.parts import Rewindable
from lightning_ballast.strategy.model import lazy_tensors
from lightning_ballast.strategy.shard import is_plain, local_values

_DEPTH, _MOST_MEMBERS = 5, 10_000
_CONTAINERS = (dict, list, set, deque)
_VALUES = (int, float, str, bytes, tuple, type(None), np.generic, torch.device, torch.dtype)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SIMPLE = (*_CONTAINERS, *_VALUES, *_GENERATORS, Tensor, np.ndarray)
_MODULES_OWN = vars(nn.Module()).keys() - {"_buffers"}
_MACHINERY = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "lightning_ballast", "loguru"}
_MACHINERY |= sys.stdlib_module_names - {"builtins", "abc", "typing", "collections", "__main__"}
_CONCURRENCY = {"threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio", "socket", "subprocess"}

Slot = tuple[Any, Any]
"""A dict or a list, and a key of it."""


class Attributes(Rewindable):
    """The containers and the tensors that a model's attributes now and some further `slots` now lead to.

    They go back in place, so that compiled code stays valid. Finding them is too slow for each step.
    """

    def __init__(self, model: nn.Module, containers: Iterable[Any] = (), slots: Iterable[Slot] = ()) -> None:
        self.irreversible: list[Slot] = []
        """Where the iterators and the environments lie, which cannot be put back once they have moved on."""
        self.leaves: list[Tensor] = []
        """The tensors that take a gradient and are no parameters of the model, such as a learnt temperature."""
        self._containers = list(containers)
        self._tensors: list[Tensor] = []
        self._model, self._seen = model, {id(module) for module in model.modules()}
        for part in model.modules():
            if not lazy_tensors(part, recurse=False):  # A lazy module's first forward cannot be undone.
                self._visit_attributes(part)
        for namespace, name in slots:
            self._visit_slot(namespace, name, _DEPTH)

    @override
    def mark(self) -> list[list[Any]]:
        return [_members(container) for container in self._containers]

    @override
    def rewind(self, mark: list[list[Any]]) -> None:
        for container, members in zip(self._containers, mark, strict=True):
            _refill(container, members)

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        return {str(index): tensor for index, tensor in enumerate(self._tensors)}

    def _visit_attributes(self, part: nn.Module) -> None:
        self._containers.append(vars(part))
        for name in vars(part).keys() - _MODULES_OWN:
            self._visit_slot(vars(part), name, _DEPTH)

    def _visit_slot(self, container: Any, key: Any, depth: int) -> None:
        value = container[key]
        if (isinstance(value, Iterator) and not isinstance(value, io.IOBase)) or _is_an_environment(value):
            self.irreversible.append((container, key))
        self._visit(value, depth)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if holds_values(local := local_values(value)):
                self._tensors.append(local)
            elif type(value) is Tensor and value.requires_grad and value.is_leaf:
                self._visit_leaf(value)
        elif isinstance(value, np.ndarray):
            if (view := view_of(value)) is not None:
                self._tensors.append(view)
        elif isinstance(value, nn.Module):
            self._visit_hidden(value)
        elif isinstance(value, _CONTAINERS):
            self._containers.append(value)
            if len(value) <= _MOST_MEMBERS:
                self._visit_members(value, depth - 1)
        elif isinstance(value, tuple):
            for member in value[:_MOST_MEMBERS]:
                self._visit(member, depth - 1)
        elif isinstance(value, LRScheduler):
            self._containers += value.optimizer.param_groups
            self._visit(vars(value), depth)
        elif _is_a_record(value) or _is_a_helper(value):
            self._visit(vars(value), depth)

    def _visit_members(self, container: Any, depth: int) -> None:
        if type(container) in (dict, list):
            for key in list(container if isinstance(container, dict) else range(len(container))):
                self._visit_slot(container, key, depth)
        else:
            for member in _members(container):
                self._visit(member, depth)

    def _visit_hidden(self, module: nn.Module) -> None:
        """Visits a metric or a teacher in a plain dict or list. A module around the model is the engine's."""
        if not any(part is self._model for part in module.modules()):
            self._visit_attributes(module)
            for parameter in module.parameters(recurse=False):
                self._visit_leaf(parameter)
            for child in module.children():
                self._visit(child, _DEPTH)

    def _visit_leaf(self, leaf: Tensor) -> None:
        if holds_values(leaf.data):
            self._tensors.append(leaf)
            self.leaves.append(leaf)


def globals_named_by(kind: type) -> list[Slot]:
    """The global variables that the user's own methods of this class mention."""
    bases = [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in _MACHINERY]
    members = [each for base in bases for each in vars(base).values()]
    methods = [unwrap(each) for each in members if isinstance(each, FunctionType)]
    return [
        (method.__globals__, name)
        for method in methods
        if isinstance(method, FunctionType)
        for name in method.__globals__.keys() & method.__code__.co_names
        if not name.startswith("__")
    ]


def holds_values(tensor: Tensor) -> bool:
    """Whether it can be copied and written back."""
    is_ordinary = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
    return is_ordinary and not tensor.is_nested and is_plain(tensor) and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    """FSDP leaves views behind whose memory it has freed. An old output of a CUDA graph or of `vmap` raises."""
    try:
        return tensor.untyped_storage().size() > 0 and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def view_of(array: np.ndarray) -> Tensor | None:
    """A tensor that writes to the array. torch has none for objects or strings, or for a reversed array."""
    try:
        return torch.from_numpy(array) if array.flags.writeable else None
    except (TypeError, ValueError):
        return None


def _is_a_record(value: Any) -> bool:
    """Whether it holds only plain values, as a running mean does."""
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is dict and not callable(value) and all(isinstance(v, _SIMPLE) for v in attributes.values())


def is_a_helpers_class(kind: type) -> bool:
    """Whether it is a class such as an agent's or a replay buffer's, and neither Python's nor an engine's."""
    is_code = issubclass(kind, type | ModuleType | FunctionType)
    return bool(kind.__dictoffset__) and not is_code and not _packages_of(kind) & _MACHINERY


def _is_a_helper(value: Any) -> bool:
    """Whether it is an object of such a class that no other thread uses."""
    if not is_a_helpers_class(type(value)) or isroutine(value):
        return False
    if type(attributes := getattr(value, "__dict__", None)) is not dict:
        return False
    return not any(_packages_of(type(each)) & _CONCURRENCY for each in list(attributes.values()))


def _packages_of(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def _is_an_environment(value: Any) -> bool:
    """Whether it has Gymnasium's interface. Its state may lie in a simulator or in another process."""
    return hasattr(type(value), "step") and getattr_static(value, "action_space", None) is not None


def _members(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: list[Any]) -> None:
    now = _members(container)
    if len(now) == len(members) and all(new is old for new, old in zip(now, members, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
