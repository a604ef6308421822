"""Describes a Trainer's set-up to the strategy layer, and refuses a strategy that Ballast does not know."""

from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.classes import is_a
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.loops.lightning.launchers import check_launcher
from lightning_ballast.loops.lightning.patches import check_lightning
from lightning_ballast.strategy import Adapter, Group, Setup, choose_adapter
from lightning_ballast.strategy.choose import check_deepspeed_config
from lightning_ballast.strategy.versions.of_torch import check_torch

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_WAY_OUT = f"Use {', '.join(_STRATEGIES)} or a subclass that wraps the model as they do, or remove Ballast's callbacks."
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def check_strategy(trainer: Trainer) -> None:
    """It needs no wrapped model, so it can come first of all."""
    strategy: Any = trainer.strategy
    if not is_a(strategy, *_STRATEGIES) or is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise UnsupportedError(
            f"Ballast does not know where {type(strategy).__name__} keeps weights and gradients. {_WAY_OUT}"
        )
    check_launcher(trainer)
    check_torch()
    check_lightning(trainer)
    if is_a(strategy, "DeepSpeedStrategy"):
        check_deepspeed_config(strategy.config)


def adapter_for(trainer: Trainer) -> Adapter:
    """Returns the adapter for the model as the Trainer has wrapped it now."""
    check_strategy(trainer)
    strategy: Any = trainer.strategy
    is_ddp = is_a(strategy, "DDPStrategy")
    setup = Setup(
        trainer.lightning_module,
        strategy.model,
        group_of(trainer),
        scaler=getattr(trainer.precision_plugin, "scaler", None),
        optimizers=lambda: trainer.optimizers,
        running_step=partial(_running_step, trainer),
        wrap_in_ddp_again=partial(_wrap_in_ddp_again, trainer) if is_ddp else None,
        ddp_comm_state=strategy._ddp_comm_state if is_ddp else None,
        saves_folders=saves_folders(trainer),
        saves_every_optimizer_state=True,
        steps_inside_forward=not trainer.lightning_module.automatic_optimization,
    )
    if (adapter := choose_adapter(setup)) is None:
        raise UnsupportedError(
            f"{type(strategy).__name__} wrapped the model in {type(strategy.model).__name__}, "
            f"and Ballast does not know where that keeps weights and gradients. {_WAY_OUT}"
        )
    return adapter


def engine_of(trainer: Trainer) -> str:
    """Names the way in which the strategy saves and loads. One device and DDP have the same."""
    kinds = {"DeepSpeedStrategy": "DeepSpeed", "FSDPStrategy": "FSDP", "ModelParallelStrategy": "ModelParallel"}
    return next((name for kind, name in kinds.items() if is_a(trainer.strategy, kind)), "plain")


def group_of(trainer: Trainer) -> Group:
    return Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def data_share(trainer: Trainer) -> tuple[int, int]:
    """The ranks of a tensor-parallel group have the same share."""
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return sampler["rank"], sampler["num_replicas"]


def saves_folders(trainer: Trainer) -> bool:
    """Tells whether a checkpoint is a folder that every rank writes to."""
    strategy: Any = trainer.strategy
    if is_a(strategy, "FSDPStrategy"):
        return strategy._state_dict_type == "sharded"
    if is_a(strategy, "ModelParallelStrategy"):
        return strategy._save_distributed_checkpoint
    return is_a(strategy, "DeepSpeedStrategy")


def _running_step(trainer: Trainer) -> str | None:
    hook = trainer.lightning_module._current_fx_name
    return hook if trainer.state.status == "running" and hook in _STEP_METHODS else None


def _wrap_in_ddp_again(trainer: Trainer) -> nn.Module:
    strategy: Any = trainer.strategy
    strategy.model = trainer.lightning_module
    strategy.configure_ddp()
    return strategy.model
