"""What is kept of each call of `training_step`, so that it can be made again."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.core import generators
from lightning_ballast.loops.lightning.reruns import Counters


@dataclass(frozen=True)
class Capture:
    arguments: Sequence[Any]
    """The batch, and its index if `training_step` takes that."""
    counters: Counters
    randomness: dict[str, Any]
    losses: list[Tensor]
    """It fills up as the batch runs."""
    samples: Callable[[], list[Any] | None] | None


class Randomness:
    """The global generators, and those that the model's modules hold as attributes."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._device = device
        self._own = {
            f"{path}.{name}": value
            for path, part in names.named_modules(module)
            for name, value in vars(part).items()
            if isinstance(value, generators.GENERATORS)
        }

    def state(self) -> dict[str, Any]:
        own = {name: generators.state_of(generator) for name, generator in self._own.items()}
        return generators.global_state(self._device) | {"own": own}

    def set_state(self, state: dict[str, Any]) -> None:
        generators.set_global_state(state, self._device)
        for name in self._own.keys() & state["own"].keys():
            generators.set_state_of(self._own[name], state["own"][name])


def with_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A batch of the same kind, in new containers. An object of an unknown kind is shared with the old one."""
    if isinstance(batch, Tensor):
        return change(batch)
    if type(batch) in (list, tuple):
        return type(batch)(with_tensors(item, change) for item in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(with_tensors(item, change) for item in batch)
    if isinstance(batch, dict | UserDict):
        changed: Any = copy.copy(batch)
        for key, value in batch.items():
            changed[key] = with_tensors(value, change)
        return changed
    if is_dataclass(batch) and not isinstance(batch, type) and hasattr(batch, "__dict__"):
        changed = copy.copy(batch)
        vars(changed).update(with_tensors(vars(batch), change))
        return changed
    return batch


def copied(batch: Any) -> Any:
    """`training_step` may change its batch in place."""
    return with_tensors(batch, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))
