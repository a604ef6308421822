"""A checkpoint's average, as a `state_dict` or inside a module."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.checkpoint.contents import PathLike, averaged_weights
from lightning_ballast.checkpoint.latest import open_checkpoint
from lightning_ballast.checkpoint.state import fitting_keys
from lightning_ballast.checkpoint.stored_averages import MAX_MISFIT
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts import adapter_outside_a_run, users_model
from lightning_ballast.shardwise import shipping
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.swap import overwrite
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.state import with_extra_state
from lightning_ballast.strategy import Adapter, Group, Layout
from lightning_ballast.strategy.shard import is_plain


def load_averaged(
    path: PathLike,
    *,
    into: nn.Module | None = None,
    name: str | None = None,
    sigma_rel: float | None = None,
    snapshots: PathLike | None = None,
    max_misfit: float = MAX_MISFIT,
) -> dict[str, Any]:
    """The whole `state_dict` of the unwrapped model, with the average in it, for a strict `load_state_dict`.

    It reads one file, or a folder of FSDP, DeepSpeed or `Loop`, in one plain process, and runs no pickled code. What
    is not averaged has its live value.

    Args:
        path: The path or URL of a checkpoint, or of a run's folder for its newest.
        into: A module that gets these values too. It may be compiled in whole or in part. If a Trainer has run it,
            it may be sharded, and all ranks must make this call. Each holds the whole `state_dict` in host memory.
        name: That of one `EMA` among several. By default, the one that evaluates.
        sigma_rel: Rebuild the average of this width from a `PostHocEMA`.
        snapshots: That callback's folder, if it has moved.
        max_misfit: The share by which a rebuild may weight the steps otherwise than that width does.

    Returns:
        A value for each key of the model's `state_dict`.

    Raises:
        CheckpointError: The checkpoint is damaged, cannot give that average, or does not fit `into`.
            Nothing changes.
        ConfigurationError: The arguments ask for both an `EMA` and a `PostHocEMA`.
        StorageError: The store cannot be reached.
    """

    def read() -> dict[str, Any]:
        readers = averaged_weights(open_checkpoint(path), name, sigma_rel, snapshots, max_misfit).readers
        values = ((names.clean(key), read()) for key, read in readers.items())
        return {key: value.clone() if isinstance(value, Tensor) else value for key, value in values}

    if into is None:
        return read()
    if not isinstance(into, nn.Module):
        raise ConfigurationError(f"`into` must be a module; got {type(into).__name__}.")
    adapter = adapter_outside_a_run(users_model(into), None)
    adapter.check_editable()
    is_sharded = not all(shard.layout.replicated for shard in adapter.tensors.values())
    with (adapter.group if is_sharded else Group.alone()).failing_together():
        weights = read()
        way_out = "So it does not fit `into`. Pass the module that trained"
        present = [*weights, *with_extra_state(adapter.module)]  # A module may keep an extra state of its own.
        keys = fitting_keys(present, lambda key: weights[key].shape, adapter, str(path), way_out)
    _write({name: weights[key] for name, key in keys.items() if key in weights}, adapter)
    shipping.keep_for_good(adapter.module)
    return weights


def _write(weights: dict[str, Any], adapter: Adapter) -> None:
    shards, group = adapter.tensors, adapter.group
    tensors = {name: value for name, value in weights.items() if name in shards}
    dense = {name: value for name, value in tensors.items() if is_plain(shards[name].read())}
    overwrite(adapter, Average(group, {name: Part(Layout.whole(v.shape, group), v) for name, v in dense.items()}))
    with torch.no_grad():
        for name, value in tensors.items():
            if value.layout != torch.strided:
                shards[name].read().copy_(value)
    for key, module in with_extra_state(adapter.module).items():
        if key in weights:
            module.set_extra_state(weights[key])
