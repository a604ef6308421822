"""What the user has passed as `Loop(state=...)`. Each rank gets its own values back.

Rank 0's lie in the index. Of an entry that differs between the ranks, as a loader's position does, each other rank
writes its own into a file.
"""

import copy
import hashlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_ballast import names
from lightning_ballast.checkpoint.readers import SavedCheckpoint, check_file
from lightning_ballast.checkpoint.readers.loop_folder import is_a_schedulers
from lightning_ballast.errors import BallastError, CheckpointError, ConfigurationError, StorageError
from lightning_ballast.files import writing
from lightning_ballast.locations import Location
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.fingerprints import checksum
from lightning_ballast.strategy.shard import local_values


def checked(state: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise ConfigurationError(
                f"`state[{name!r}]` must have `state_dict` and `load_state_dict`, as a scheduler has; got {value!r}."
            )
    return dict(state)


def save(state: Mapping[str, Any], group: Group, subfolder: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the entries of the index, and by its name this rank's file, if it needs one. Call it on all ranks."""
    with group.failing_together():
        own = {name: value.state_dict() for name, value in state.items()}
        fingerprints = {name: _digest(value) for name, value in own.items()} if group.size > 1 else {}
    first, *others = group.gather_objects(fingerprints)
    differing = sorted({name for other in others for name in first | other if first.get(name) != other.get(name)})
    if not differing:
        return {"state": own}, {}
    described = {"names": differing, "folder": subfolder, "count": group.size}
    file = {_file(described, group): {name: own[name] for name in differing if name in own}}
    return {"state": own, "state_by_rank": described}, file if group.rank > 0 else {}


def read(state: Mapping[str, Any], group: Group, saved: SavedCheckpoint) -> dict[str, Any]:
    """This rank's saved values. It needs no other rank."""
    if saved.kind == "Loop":
        values = _own_values(state, group, saved.path, saved.contents["loop"])
    else:  # A Trainer keeps its schedulers in a list, and has nothing else that could be meant.
        schedulers = [name for name, value in state.items() if is_a_schedulers(value.state_dict())]
        values = dict(zip(schedulers, saved.contents.get("lr_schedulers", ()), strict=False))
        values = copy.deepcopy(saved.without_pickled_code(values))
    if lacking := [f"`state[{name!r}]`" for name in state if name not in values]:
        raise CheckpointError(f"{saved.path} lacks {names.listed(lacking)}. Take that out of `state` for this load.")
    return values


def mark(state: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    """Returns a function that puts `state` and the optimizers' settings back as they are now.

    It leaves a loader alone, which may begin to read when it is asked for its state.
    """
    keepers = [each for each in state.values() if isinstance(each, nn.Module) or not isinstance(each, Iterable)]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    states = copy.deepcopy([keeper.state_dict() for keeper in keepers])
    settings = copy.deepcopy([{key: value for key, value in group.items() if key != "params"} for group in groups])

    def put_back() -> None:
        for keeper, values in zip(keepers, states, strict=True):
            keeper.load_state_dict(values)
        for group, values in zip(groups, settings, strict=True):
            group.update(values)

    return put_back


def write_file(contents: dict[str, Any], file: Location) -> None:
    """Writes the index or a rank's file. They hold only what loads under `weights_only=True`."""
    try:
        with writing(file) as partial:
            torch.save(contents, partial)
            read_file(partial, shown_as=file)  # What cannot be loaded is refused now, and not at the resume.
    except BallastError:
        raise
    except (OSError, RuntimeError) as error:
        raise StorageError(f"Cannot write {file}: {error}. Make room there, and save again.") from None


def read_file(file: Location, *, shown_as: Location | None = None) -> dict[str, Any]:
    data = file.read_bytes()
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        kinds = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise CheckpointError(
            f"The state for {shown_as or file} holds {names.listed(kinds)}, which only pickled code could rebuild. "
            "Keep to tensors and plain containers, or allow the class with `torch.serialization.add_safe_globals`."
        ) from error


def _own_values(state: Mapping[str, Any], group: Group, folder: Location, index: Mapping[str, Any]) -> dict[str, Any]:
    values, described = index["state"], index.get("state_by_rank")
    differing = [name for name in described["names"] if name in state] if described else []
    if described is None or not differing:
        return values
    if described["count"] != group.size:
        entries = names.listed(f"`state[{name!r}]`" for name in differing)
        raise CheckpointError(
            f"In {folder}, each of {described['count']} ranks has its own values of {entries}, and this run "
            f"has {group.size}. Resume on {described['count']} ranks, or take that out of `state` for this load."
        )
    if group.rank == 0:
        return values
    check_file(file := folder / _file(described, group))
    return {name: value for name, value in values.items() if name not in differing} | read_file(file)


def _file(described: Mapping[str, Any], group: Group) -> str:
    return f"{described['folder']}/rank-{group.rank:05}.pt"


def _digest(value: Any) -> str:
    """A hash of the values. It leaves the devices out, and unlike a `repr` it covers the middle of an array."""
    dense = tree_map_only(Tensor, lambda tensor: local_values(tensor).to_dense(), value)
    summary = tree_map_only(Tensor, lambda tensor: (tensor.dtype, tensor.shape, int(checksum(tensor))), dense)
    return hashlib.sha256(pickle.dumps(summary)).hexdigest()
