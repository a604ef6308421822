"""Puts back what a second call of `training_step` writes: metrics, counters, buffers, and weights set by hand."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.blanks import is_plain, local_values

_MOST_BYTES = 1 << 30
"""The smallest tensors are copied to the host up to this sum, and the larger ones only if they are known to change."""
_DEPTH, _MOST_MEMBERS = 4, 10_000
_CONTAINERS = (dict, list, set, deque)
_SIMPLE = (*_CONTAINERS, Tensor, int, float, str, tuple, type(None))
_MODULES_OWN = vars(nn.Module()).keys() - {"_buffers"}


@contextmanager
def preserving(adapter: Adapter, optimizers: Sequence[Optimizer], written_by_hand: Collection[str]) -> Iterator[None]:
    """Enter it on all ranks. Everything is restored in place, so that compiled code stays valid."""
    found = _Found()
    for part in adapter.module.modules():
        found.containers.append((vars(part), _members(vars(part))))
        for name in vars(part).keys() - _MODULES_OWN:
            found.visit(vars(part)[name], _DEPTH)
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    found.containers += [(group, _members(group)) for group in groups]
    weights = {name: shard for name, shard in adapter.weights.items() if is_plain(shard.read())}
    tensors = [(False, tensor, tensor.detach) for tensor in found.tensors]
    tensors += [(name in written_by_hand, shard.read(), shard.read) for name, shard in weights.items()]
    copies, size = [], 0
    for is_needed, tensor, read in sorted(tensors, key=lambda each: each[1].nbytes):
        size += tensor.nbytes
        if is_needed or size <= _MOST_BYTES:
            copies.append((read, tensor.detach().to("cpu", copy=True)))
    try:
        yield
    finally:
        for container, members in found.containers:
            _refill(container, members)
        with adapter.edit_weights():
            for read, copy in copies:
                if (live := read().data).shape == copy.shape:
                    live.copy_(copy)


class _Found:
    """The containers and the tensors that some attributes lead to."""

    def __init__(self) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self.tensors: list[Tensor] = []
        self._seen: set[int] = set()

    def visit(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if _holds_values(local := local_values(value)):
                self.tensors.append(local)
        elif isinstance(value, _CONTAINERS):
            self.containers.append((value, members := _members(value)))
            for member in members if len(members) <= _MOST_MEMBERS else ():
                self.visit(member, depth - 1)
        elif _is_a_record(value):
            self.visit(vars(value), depth)


def _holds_values(tensor: Tensor) -> bool:
    """FSDP leaves views of weights behind whose memory it has freed."""
    is_ordinary = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
    return is_ordinary and is_plain(tensor) and tensor.untyped_storage().size() > 0


def _is_a_record(value: Any) -> bool:
    """Such as a running mean. An object with anything else in it may belong to an engine or to another thread."""
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is dict and not callable(value) and all(isinstance(v, _SIMPLE) for v in attributes.values())


def _members(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: list[Any]) -> None:
    now = _members(container)
    if len(now) == len(members) and all(map(is_, now, members)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
