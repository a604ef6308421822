"""A checkpoint's average, as a `state_dict` or inside a module."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.checkpoint.posthoc import MAX_MISFIT
from lightning_ballast.checkpoint.reading import PathLike, averaged_weights, open_checkpoint
from lightning_ballast.checkpoint.tensors import check_fit
from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError, ConfigurationError
from lightning_ballast.loops.models import adapter_outside_a_run, users_model
from lightning_ballast.shardwise import shipping
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.swap import overwrite
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter, Group, Layout
from lightning_ballast.strategy.blanks import is_plain
from lightning_ballast.strategy.module_state import with_extra_state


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
        path: The checkpoint's path or URL.
        into: A module that gets these values too. It may be compiled in whole or in part. If a Trainer has run it,
            it may be sharded, and all ranks must make this call.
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
        tensors = _fitting(weights, adapter, path)
    _write(weights, tensors, adapter)
    shipping.keep_for_good(adapter.module)
    return weights


def _fitting(weights: dict[str, Any], adapter: Adapter, path: PathLike) -> dict[str, Tensor]:
    """The values for the module's tensors, by their first names. The module's `strict_loading` allows gaps."""
    found = {}
    for name, shard in adapter.tensors.items():
        if key := next((key for key in (name, *shard.aliases) if key in weights), None):
            found[name] = weights[key]
    known = {key for name, shard in adapter.tensors.items() for key in (name, *shard.aliases)}
    known |= {names.clean(name) for name, _ in adapter.module.named_buffers()} | with_extra_state(adapter.module).keys()
    metrics = {name for name, module in names.named_modules(adapter.module) if is_a(module, "Metric")}
    missing = [name for name in adapter.tensors if name not in found]
    unexpected = [key for key in weights if key not in known and key.rpartition(".")[0] not in metrics]
    if not found or ((missing or unexpected) and getattr(adapter.module, "strict_loading", True)):
        raise CheckpointError(
            f"{path} does not fit `into`: it lacks {names.listed(missing) or 'nothing'}, and the module lacks "
            f"{names.listed(unexpected) or 'nothing'}. Pass the module that trained, or set `strict_loading = False`."
        )
    shapes = {name: value.shape for name, value in found.items()}
    check_fit(shapes, adapter.tensors, str(path), way_out="Pass the module that trained.")
    return found


def _write(weights: dict[str, Any], tensors: dict[str, Tensor], adapter: Adapter) -> None:
    shards, group = adapter.tensors, adapter.group
    dense = {name: value for name, value in tensors.items() if is_plain(shards[name].read())}
    overwrite(adapter, Average(group, {name: Part(Layout.whole(v.shape, group), v) for name, v in dense.items()}))
    with torch.no_grad():
        for name, value in tensors.items():
            if value.layout != torch.strided:
                shards[name].read().copy_(value)
    for key, module in with_extra_state(adapter.module).items():
        if key in weights:
            module.set_extra_state(weights[key])
