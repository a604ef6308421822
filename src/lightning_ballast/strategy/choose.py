"""Picks the adapter from the wrapped model, so that subclassed strategies work, and refuses what it does not know."""

from typing import cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.frameworks import is_a
from lightning_ballast.strategy.adapters.ddp import DDPAdapter
from lightning_ballast.strategy.adapters.dtensor import DTensorAdapter
from lightning_ballast.strategy.adapters.fsdp1 import FSDP1Adapter
from lightning_ballast.strategy.adapters.replicated import ReplicatedAdapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter
from lightning_ballast.strategy.versions import require

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_WAY_OUT = f"Use {', '.join(_STRATEGIES)} or a subclass that wraps the model as they do, or remove Ballast's callbacks."


def check_strategy(trainer: Trainer) -> None:
    """Refuses a strategy that is none of the known ones, before the model is wrapped."""
    if not is_a(trainer.strategy, *_STRATEGIES) or is_a(trainer.strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise UnsupportedError(
            f"Ballast does not know where {type(trainer.strategy).__name__} keeps weights and gradients. {_WAY_OUT}"
        )
    require(trainer.precision_plugin, "_after_closure")
    require(trainer._logger_connector, "_callback_metrics", "_logged_metrics")
    require(trainer.fit_loop, "_combined_loader", "_data_source")
    require(trainer.fit_loop.epoch_loop, "_batches_that_stepped", "_on_before_fetch", "_on_after_fetch")


def saves_folders(trainer: Trainer) -> bool:
    """Whether a checkpoint is a folder that every rank writes to."""
    strategy = trainer.strategy
    return (
        getattr(strategy, "_state_dict_type", None) == "sharded"
        or getattr(strategy, "_save_distributed_checkpoint", False)
        or is_a(strategy, "DeepSpeedStrategy")
    )


def group_of(trainer: Trainer) -> Group:
    return Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def adapter_for(trainer: Trainer) -> Adapter:
    """The adapter for the model as the Trainer has wrapped it now."""
    check_strategy(trainer)
    module, wrapped = trainer.lightning_module, cast(nn.Module, trainer.strategy.model)
    group = group_of(trainer)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if is_a(wrapped, "DeepSpeedEngine"):
        # Here, so that DeepSpeed is imported only when it is the engine.
        from lightning_ballast.strategy.adapters.deepspeed import deepspeed_adapter

        return deepspeed_adapter(module, group, wrapped)
    if units := [unit for unit in wrapped.modules() if isinstance(unit, FullyShardedDataParallel)]:
        return FSDP1Adapter(module, group, scaler, units)
    if has_dtensors(module):
        return DTensorAdapter(module, group, scaler)
    if isinstance(wrapped, DistributedDataParallel):
        return DDPAdapter(module, group, scaler, wrapped)
    if wrapped is not module:
        raise UnsupportedError(
            f"{type(trainer.strategy).__name__} wrapped the model in {type(wrapped).__name__}, "
            f"and Ballast does not know where that keeps weights and gradients. {_WAY_OUT}"
        )
    return ReplicatedAdapter(module, group, scaler)


def adapter_for_module(module: nn.Module) -> Adapter:
    """The adapter for a module outside a run: that of its last Trainer, or a plain one."""
    trainer = cast(LightningModule, module)._trainer if is_a(module, "LightningModule") else None
    if trainer is not None and trainer.lightning_module is module:
        return adapter_for(trainer)
    if has_dtensors(module):
        raise UnsupportedError(
            f"This {type(module).__name__} is sharded, but no Trainer runs it. "
            "Pass the Trainer's own module, or one that is not sharded."
        )
    return ReplicatedAdapter(module, Group(0, 1, torch.device("cpu")))


def has_dtensors(module: nn.Module) -> bool:
    # An FSDP2 unit that is gathered at the moment shows plain parameters.
    return any(isinstance(unit, FSDPModule) for unit in module.modules()) or any(
        isinstance(parameter, DTensor) for parameter in module.parameters()
    )
