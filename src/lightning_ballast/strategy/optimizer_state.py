"""Lays an optimizer's state, given by parameter name, out for the tensors that this engine steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_iter, tree_map_only

from lightning_ballast.errors import CheckpointError
from lightning_ballast.strategy.model import ShardedModel
from lightning_ballast.strategy.optimizers import is_well_known
from lightning_ballast.strategy.shard import Layout, local_values

Windows = dict[Tensor, list[tuple[str, slice]]]
"""For each tensor that an optimizer steps: the parameters in it, in order, with their elements."""
States = Mapping[str, Mapping[str, Any]]
STEP = "step"
"""Like torch's own `load_state_dict`, Ballast knows this one field by its name."""


@dataclass(frozen=True)
class LazyTensor:
    """A whole tensor in a checkpoint, which is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    read_part: Callable[[Layout, int], Tensor] | None = None
    """For files from which a rank can read its part without the rest."""

    def part(self, layout: Layout, rank: int) -> Tensor:
        return layout.cut(self.read()) if self.read_part is None else self.read_part(layout, rank)


def check_loadable(model: ShardedModel, states: States) -> None:
    """Refuses state that is not shaped like its parameter, if this engine shards that."""
    for name, fields in states.items():
        layout = model.weights[name].layout
        for field, value in fields.items():
            shapes = {each.shape for each in tree_iter(value) if isinstance(each, LazyTensor)} - {(), (1,)}
            if not layout.replicated and shapes and not (isinstance(value, LazyTensor) and value.shape == layout.shape):
                raise CheckpointError(
                    f"The optimizer's {field!r} of {name} is not shaped like that parameter, so it cannot be sharded "
                    "with it. Go on with one device or DDP, or with the engine that saved it."
                )


def laid_out(
    model: ShardedModel, optimizer: Optimizer, windows: Windows, states: States, *, is_flat: bool, casts: bool
) -> dict[Tensor, dict[str, Any]]:
    """The state of each tensor that the optimizer steps. It frees the present one, and reads one tensor at a time.

    A flat partition gets the highest step count that any parameter has. If it `casts`, moments get their owner's dtype.
    """
    furthest = max(states, key=lambda name: step_of(states[name]), default="")
    found: dict[Tensor, dict[str, Any]] = {}
    for stepped, members in windows.items():
        optimizer.state.pop(stepped, None)
        known = [(name, window) for name, window in members if name in states]
        model_name = furthest if is_flat else next((name for name, _ in known), "")
        if not model_name or not stepped.numel():
            continue
        state = found[stepped] = {}
        for field, value in states[model_name].items():
            if field == STEP:
                state[field] = _step_count(optimizer, stepped, value)
            elif isinstance(value, LazyTensor) and value.shape == model.weights[model_name].layout.shape:
                pieces = [
                    (model.weights[n].layout, window, states[n][field]) for n, window in known if field in states[n]
                ]
                state[field] = _assembled(stepped, pieces, model.group.rank, casts=casts)
            else:
                state[field] = read_all(value, stepped.device)
    return found


def step_of(fields: Mapping[str, Any]) -> int:
    return int(read_all(fields.get(STEP, 0)))


def _assembled(stepped: Tensor, pieces: list[tuple[Layout, slice, LazyTensor]], rank: int, *, casts: bool) -> Tensor:
    tensor = torch.zeros_like(stepped, requires_grad=False)
    for layout, window, lazy in pieces:
        values = lazy.part(layout, rank)
        if not casts or values.is_floating_point() != tensor.is_floating_point():
            tensor = tensor.to(values.dtype)
        target = local_values(tensor)
        target = target if window == slice(None) else target[window]
        target.copy_(values.reshape(target.shape))
    return tensor


def _step_count(optimizer: Optimizer, stepped: Tensor, saved: Any) -> Any:
    """A saved count in this optimizer's form. torch's optimizers count in a tensor, and DeepSpeed's in a number."""
    count = read_all(saved)
    if not is_well_known(optimizer):
        return count
    if not type(optimizer).__module__.startswith("torch."):
        return int(count)
    is_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    return torch.tensor(float(count), dtype=torch.float32, device=stepped.device if is_on_device else "cpu")


def read_all(value: Any, device: torch.device | str = "cpu") -> Any:
    """A small part of a checkpoint, with every tensor inside it read."""
    return tree_map_only(LazyTensor, lambda each: each.read().to(device, copy=True), value)
