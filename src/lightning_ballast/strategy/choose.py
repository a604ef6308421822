"""Picks the adapter from the wrapped model, so that subclassed strategies work.

An adapter is imported only when its engine runs, so that a change in one engine cannot break the others.
"""

from typing import Any, cast

import torch
from torch import nn

from lightning_ballast.classes import is_a
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.model import Setup
from lightning_ballast.strategy.versions import importing
from lightning_ballast.strategy.versions.of_deepspeed import check_deepspeed


def choose_adapter(setup: Setup) -> Adapter | None:
    """Returns the engine's adapter, or None for a wrapper that Ballast does not know."""
    if is_a(setup.wrapped, "DeepSpeedEngine"):
        with importing("DeepSpeed"):
            from lightning_ballast.strategy.adapters.deepspeed import deepspeed_adapter
        return deepspeed_adapter(setup)
    if units := fsdp1_units(setup.wrapped):
        with importing("FSDP1"):
            from lightning_ballast.strategy.adapters.fsdp1 import FSDP1Adapter
        return FSDP1Adapter(setup, units)
    if has_dtensors(setup.module):
        with importing("FSDP2 and tensor parallelism"):
            from lightning_ballast.strategy.adapters.dtensor import DTensorAdapter
        return DTensorAdapter(setup)
    if is_a(setup.wrapped, "DistributedDataParallel"):
        with importing("DDP"):
            from lightning_ballast.strategy.adapters.ddp import DDPAdapter
        return DDPAdapter(setup)
    return Adapter(setup) if setup.wrapped is setup.module else None


def check_deepspeed_config(config: dict[str, object]) -> None:
    """Refuses a release or a config under which the engine should not even start."""
    check_deepspeed()
    with importing("DeepSpeed"):
        from lightning_ballast.strategy.adapters.deepspeed import check_config
    check_config(config)


def computing_device(wrapped: nn.Module) -> torch.device:
    """The device on which the engine computes and communicates. Offloaded weights lie on the host instead."""
    if units := fsdp1_units(wrapped):
        return cast(torch.device, units[0].compute_device)
    weights: list[Any] = list(wrapped.parameters())
    sharded = next((weight for weight in weights if is_a(weight, "DTensor")), None)
    if sharded is None or (kind := sharded.device_mesh.device_type) == sharded.device.type:
        return (weights[0] if sharded is None else sharded).device
    return torch.device(kind, torch.get_device_module(kind).current_device())  # FSDP2 takes the current card too.


def fsdp1_units(module: nn.Module) -> list[nn.Module]:
    return [unit for unit in module.modules() if is_a(unit, "FullyShardedDataParallel")]


def has_dtensors(module: nn.Module) -> bool:
    # An FSDP2 unit that is gathered at the moment shows plain parameters.
    return any(is_a(unit, "FSDPModule") for unit in module.modules()) or any(
        is_a(parameter, "DTensor") for parameter in module.parameters()
    )


def tensor_parallel_size(module: nn.Module) -> int:
    """How many neighbouring ranks work on one batch. A mesh does not record what an axis is for, so its name tells."""
    weights: list[Any] = list(module.parameters())
    has_fsdp2 = any(is_a(unit, "FSDPModule") for unit in module.modules())
    for mesh in (weight.device_mesh for weight in weights if is_a(weight, "DTensor")):
        if mesh.mesh_dim_names is None and mesh.ndim == 1 and not has_fsdp2:
            return mesh.size()
        if mesh.mesh_dim_names and mesh.mesh_dim_names[-1] in ("tp", "tensor_parallel"):
            return mesh.size(mesh.ndim - 1)
    return 1
