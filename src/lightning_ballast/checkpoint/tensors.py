"""Whole tensors by clean name, in the state of rank 0, for a checkpoint that is one file."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.errors import CheckpointError
from lightning_ballast.names import listed
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Group, Layout, Shard


def shapes_and_dtypes(average: Average) -> dict[str, Any]:
    return {
        "shapes": {name: list(part.layout.shape) for name, part in average.parts.items()},
        "dtypes": {name: str(part.values.dtype).removeprefix("torch.") for name, part in average.parts.items()},
    }


def store(average: Average) -> dict[str, Any]:
    """Call it on all ranks, unless the average is replicated."""
    group = average.group
    parts = average.collect({name: Layout.on_rank(part.layout.shape, 0, group) for name, part in average.parts.items()})
    return {
        **shapes_and_dtypes(average),
        "tensors": {name: part.values for name, part in parts.items() if group.rank == 0},
    }


def restore(stored: Mapping[str, Any], group: Group, owner: str) -> Average:
    """The stored tensors as an average that lies on rank 0. Call it on all ranks."""
    with group.failing_together():
        parts = {name: _part(stored, name, group, owner) for name in stored["shapes"]}
    return Average(group, parts)


def check_fit(shapes: Mapping[str, Sequence[int]], shards: Mapping[str, Shard], owner: str, way_out: str = "") -> None:
    """Refuses tensors that belong to another model."""
    faults = [
        f"{name} is not in the model"
        if name not in shards
        else f"{name} has the shape {tuple(shape)}, but {shards[name].layout.shape} in the model"
        for name, shape in shapes.items()
        if name not in shards or shards[name].layout.shape != tuple(shape)
    ]
    if faults:
        way_out = way_out or (
            f"Use the model that it was made for, or remove {owner!r} from the checkpoint's 'callbacks' to start "
            "that callback afresh."
        )
        raise CheckpointError(f"The state of {owner} is for another model: {listed(faults, most=3)}. {way_out}")


def _part(stored: Mapping[str, Any], name: str, group: Group, owner: str) -> Part:
    layout = Layout.on_rank(stored["shapes"][name], 0, group)
    dtype = getattr(torch, str(stored["dtypes"].get(name)), None)
    values = stored["tensors"].get(name)
    if isinstance(dtype, torch.dtype) and group.rank != 0:
        return Part(layout, torch.empty(0, dtype=dtype))
    if not isinstance(values, Tensor) or (values.shape, values.dtype) != (layout.shape, dtype):
        raise CheckpointError(
            f"The state of {owner} lacks the values of {name!r}, or they are damaged. Only the state that rank 0 "
            "saved holds values: use that one, or another checkpoint."
        )
    return Part(layout, values)
