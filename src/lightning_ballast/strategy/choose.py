"""Picks the adapter from the wrapped model, so that subclassed strategies work, and refuses what it does not know."""

from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.frameworks import is_a, trainer_of
from lightning_ballast.strategy.adapters.replicated import ReplicatedAdapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter
from lightning_ballast.strategy.versions import importing
from lightning_ballast.strategy.versions.of_deepspeed import check_deepspeed
from lightning_ballast.strategy.versions.of_lightning import check_lightning
from lightning_ballast.strategy.versions.of_torch import check_torch

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_WAY_OUT = f"Use {', '.join(_STRATEGIES)} or a subclass that wraps the model as they do, or remove Ballast's callbacks."


def check_strategy(trainer: Trainer) -> None:
    """Refuses a strategy that is none of the known ones, before the model is wrapped."""
    if not is_a(trainer.strategy, *_STRATEGIES) or is_a(trainer.strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise UnsupportedError(
            f"Ballast does not know where {type(trainer.strategy).__name__} keeps weights and gradients. {_WAY_OUT}"
        )
    check_torch()
    check_lightning(trainer)
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        check_deepspeed()
        with importing("DeepSpeed"):
            from lightning_ballast.strategy.adapters.deepspeed.settings import check_config
        check_config(cast(Any, trainer.strategy).config)


def saves_folders(trainer: Trainer) -> bool:
    """Whether a checkpoint is a folder that every rank writes to."""
    strategy: Any = trainer.strategy
    if is_a(strategy, "FSDPStrategy"):
        return strategy._state_dict_type == "sharded"
    if is_a(strategy, "ModelParallelStrategy"):
        return strategy._save_distributed_checkpoint
    return is_a(strategy, "DeepSpeedStrategy")


def group_of(trainer: Trainer) -> Group:
    return Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def adapter_for(trainer: Trainer) -> Adapter:
    """The adapter for the model as the Trainer has wrapped it now.

    An adapter is imported only when its engine runs, so that a change in one engine cannot break the others.
    """
    check_strategy(trainer)
    module, wrapped = trainer.lightning_module, cast(nn.Module, trainer.strategy.model)
    group = group_of(trainer)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if is_a(wrapped, "DeepSpeedEngine"):
        with importing("DeepSpeed"):
            from lightning_ballast.strategy.adapters.deepspeed import deepspeed_adapter
        return deepspeed_adapter(module, group, wrapped)
    if units := [unit for unit in wrapped.modules() if is_a(unit, "FullyShardedDataParallel")]:
        with importing("FSDP1"):
            from lightning_ballast.strategy.adapters.fsdp1 import FSDP1Adapter
        return FSDP1Adapter(module, group, scaler, units)
    if has_dtensors(module):
        with importing("FSDP2 and tensor parallelism"):
            from lightning_ballast.strategy.adapters.dtensor import DTensorAdapter
        return DTensorAdapter(module, group, scaler)
    if is_a(wrapped, "DistributedDataParallel"):
        with importing("DDP"):
            from lightning_ballast.strategy.adapters.ddp import DDPAdapter
        return DDPAdapter(module, group, scaler, wrapped)
    if wrapped is not module:
        raise UnsupportedError(
            f"{type(trainer.strategy).__name__} wrapped the model in {type(wrapped).__name__}, "
            f"and Ballast does not know where that keeps weights and gradients. {_WAY_OUT}"
        )
    return ReplicatedAdapter(module, group, scaler)


def adapter_for_module(module: nn.Module) -> Adapter:
    """The adapter for a module outside a run: that of its last Trainer, or a plain one."""
    trainer = trainer_of(module)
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
    return any(is_a(unit, "FSDPModule") for unit in module.modules()) or any(
        is_a(parameter, "DTensor") for parameter in module.parameters()
    )
