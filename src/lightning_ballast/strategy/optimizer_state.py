"""Moments and step counts, wherever the engine keeps them. Never the learning rate."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.classes import is_a
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.layout import Layout
from lightning_ballast.strategy.shard import Shard


@dataclass(frozen=True)
class StateEntry:
    optimizer: Optimizer
    owner: Tensor
    """What it steps, whether or not that has state yet: a parameter, its master or a flat partition."""
    replicated: bool

    @property
    def states(self) -> dict[Tensor, Any]:
        return self.optimizer.state

    @property
    def key(self) -> str:
        """It holds within this process."""
        return f"{id(self.optimizer)}/{id(self.owner)}"


@dataclass(frozen=True)
class _Blank:
    """Stands for a tensor in a `StateStructure`."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def fits(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.shape, value.dtype) == (self.shape, self.dtype)

    def allocate(self, owner: Tensor) -> Tensor:
        if self.shape == owner.shape:  # and then it is sharded like the owner
            return torch.empty_like(owner, dtype=self.dtype, device=self.device)
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


StateStructure = dict[str, dict[str, Any]]


class OptimizerState:
    """To copy it, keep the `structure` and the `shards`' values. To restore it, `rebuild`, and fill the shards."""

    def __init__(self, entries: Callable[[], Iterator[StateEntry]], group: Group) -> None:
        self._entries, self._group = entries, group

    def structure(self) -> StateStructure:
        """Which tensors there are, and a copy of all else, such as step counts."""
        return {
            entry.key: {
                field: _Blank(value.shape, value.dtype, value.device) if is_bulky(value) else _copy(value)
                for field, value in entry.states[entry.owner].items()
            }
            for entry in self._entries()
            if entry.states.get(entry.owner)
        }

    def shards(self) -> dict[str, Shard]:
        """The layout of one that is not replicated says no more than that."""
        shards = {}
        for entry in self._entries():
            for field, value in entry.states.get(entry.owner, {}).items():
                if is_bulky(value):
                    shape = local_values(value).shape
                    layout = Layout.whole(shape, self._group) if entry.replicated else Layout.private(shape)
                    shards[f"{entry.key}/{field}"] = Shard(field, layout, partial(local_values, value))
        return shards

    def rebuild(self, structure: StateStructure) -> None:
        """Keeps the tensors that still fit, and removes state that came later."""
        for entry in self._entries():
            present = entry.states.pop(entry.owner, {})
            if entry.key in structure:
                entry.states[entry.owner] = {
                    field: _restored(saved, present.get(field), entry.owner)
                    for field, saved in structure[entry.key].items()
                }


def _restored(saved: Any, present: Any, owner: Tensor) -> Any:
    if isinstance(saved, _Blank):
        return present if saved.fits(present) else saved.allocate(owner)
    return _copy(saved)


def is_bulky(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not value.is_sparse


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def local_values(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_a(tensor, "DTensor") else tensor
