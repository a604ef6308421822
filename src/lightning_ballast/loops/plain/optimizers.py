"""An optimizer's state by parameter name, with each large tensor laid out like its parameter."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_iter

from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.checkpoint.restore import Target
from lightning_ballast.classes import is_a
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter, Layout
from lightning_ballast.strategy.blanks import is_bulky, local_values


def describe(adapter: Adapter, optimizer: Optimizer, folder_save: FolderSave, subfolder: str) -> dict[str, Any]:
    """Adds the large tensors to the save, and returns all else. Call it on all ranks."""
    group, kinds, parts = adapter.group, {}, {}
    small: dict[str, dict[str, Any]] = {}
    with group.failing_together():
        held = Target.of(adapter, optimizer).names
        if not _holds_all_its_state(optimizer):
            raise UnsupportedError(
                f"{type(optimizer).__name__} keeps state beside that of its parameters, which `loop.save` would lose. "
                "Use a Trainer, or another optimizer."
            )
        for name in (name for members in held for name in members):
            for field, value in optimizer.state.get(adapter.parameters[name], {}).items():
                if is_bulky(value) and value.numel() == 0:
                    continue
                if is_bulky(value):
                    parts[f"{name}/{field}"] = part = _part(adapter, name, field, value, optimizer)
                    kinds[name, field] = part.values.dtype
                elif not adapter.weights[name].layout.replicated and any(is_bulky(each) for each in tree_iter(value)):
                    raise _unmappable(optimizer, name, field, f"a {type(value).__name__}")
                else:
                    small.setdefault(name, {})[field] = _plain(value)
    # Under FSDP1, a rank has no state at all for a parameter of which it holds nothing.
    for their_small, their_kinds in reversed(group.gather_objects((small, kinds))):
        small, kinds = small | their_small, kinds | their_kinds
    for (name, field), dtype in kinds.items():
        parts.setdefault(f"{name}/{field}", Part(adapter.weights[name].layout, torch.empty(0, dtype=dtype)))
    return {
        "kind": type(optimizer).__name__,
        "names": held,
        "param_groups": [{k: v for k, v in each.items() if k != "params"} for each in optimizer.param_groups],
        "small": small,
        "others": {key: _plain(value) for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
        "tensors": folder_save.add(Average(group, parts), subfolder),
    }


def _holds_all_its_state(optimizer: Optimizer) -> bool:
    """A wrapper may keep some in an inner optimizer, or beside `state` and `param_groups`."""
    if is_a(optimizer, "ZeroRedundancyOptimizer"):  # Its `state_dict` needs a collective first.
        return False
    saved = optimizer.state_dict()
    return set(saved) == {"state", "param_groups"} and len(saved["state"]) == len(optimizer.state)


def _part(adapter: Adapter, name: str, field: str, value: Tensor, optimizer: Optimizer) -> Part:
    shard, local = adapter.weights[name], local_values(value).detach()
    if value.shape == adapter.parameters[name].shape and local.shape == shard.layout.local_shape:
        return Part(shard.layout, local)
    if shard.layout.replicated:
        return Part(Layout.whole(local.shape, adapter.group), local)
    raise _unmappable(optimizer, name, field, f"the shape {tuple(value.shape)}")


def _unmappable(optimizer: Optimizer, name: str, field: str, form: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(optimizer).__name__} keeps {field!r} of {name} in {form}, which cannot be mapped to that sharded "
        "parameter. Use DDP, or an optimizer that works element by element."
    )


def _plain(value: Any) -> Any:
    return local_values(value).detach().cpu() if isinstance(value, Tensor) else value
