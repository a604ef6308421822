"""Whole tensors by clean name, as one file stores them, and the one check that stored tensors fit a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError
from lightning_ballast.names import clean, listed, named_modules
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.state import with_extra_state
from lightning_ballast.strategy import Group, Layout, Shard, ShardedModel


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


def check_fit(
    shapes: Mapping[str, Sequence[int]],
    shards: Mapping[str, Shard],
    owner: str,
    way_out: str = "",
    lacking: Sequence[str] = (),
) -> None:
    """Refuses a state that belongs to another model. `lacking` is what the model needs and the state does not have."""
    faults = [f"it lacks {listed(lacking)}"] if lacking else []
    faults += [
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


def fitting_keys(
    keys: Iterable[str], shape_of: Callable[[str], Sequence[int]], model: ShardedModel, owner: str, way_out: str
) -> dict[str, str]:
    """The key in a whole `state_dict` for each of a model's tensors and extra states, after `check_fit`.

    As in Lightning, a module with `strict_loading = False` allows gaps. `way_out` is the start of a sentence.
    """
    module, shards, name_map = model.module, model.tensors, model.name_map
    by_spelling, wanted = {clean(key): key for key in keys}, [*shards, *with_extra_state(module)]
    found = {name: by_spelling[spelling] for name in wanted if (spelling := name_map.find(name, by_spelling))}
    shapes, lacking = {name: shape_of(key) for name, key in found.items() if name in shards}, []
    if getattr(module, "strict_loading", True) or not found:
        known = {*name_map, *wanted, *(clean(name) for name, _ in module.named_buffers())}
        metrics = {path for path, part in named_modules(module) if is_a(part, "Metric")}
        shapes |= {key: () for key in by_spelling if key not in known and key.rpartition(".")[0] not in metrics}
        lacking = [name for name in wanted if name not in found]
    has_gaps = lacking or not shapes.keys() <= shards.keys()
    allowing_gaps = ", or set `strict_loading = False` on the module" if has_gaps and found else ""
    check_fit(shapes, shards, owner, f"{way_out}{allowing_gaps}.", lacking)
    return found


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
