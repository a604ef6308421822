"""What drives a step: a Trainer in `lightning`, or the user's own loop in `plain`.

Features import from here alone: the base class of a callback, and what serves a model when no run is under way.
"""

from typing import Any

from torch import nn

from lightning_ballast.classes import is_a
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.hosts.lightning import LightningHooks, adapter_for
from lightning_ballast.hosts.lightning.packages import trainer_of
from lightning_ballast.hosts.lightning.reruns import as_a_trainer_takes_it, with_an_idle_trainer
from lightning_ballast.hosts.lightning.saving import saving_inside
from lightning_ballast.strategy import Adapter, Group, Setup, choose_adapter
from lightning_ballast.strategy.choose import fsdp1_units, has_dtensors
from lightning_ballast.strategy.versions import require

__all__ = [
    "LightningHooks",
    "adapter_outside_a_run",
    "as_a_trainer_takes_it",
    "engines_model",
    "saving_inside",
    "users_model",
    "with_an_idle_trainer",
]


def engines_model(model: Any) -> nn.Module:
    """Takes off the wrappers of Fabric and `torch.compile`, and leaves the engine's on."""
    if is_a(model, "_FabricModule"):
        require(model, "_forward_module")
        return engines_model(model._forward_module)
    return engines_model(model._orig_mod) if is_a(model, "OptimizedModule") else model


def users_model(model: nn.Module) -> nn.Module:
    """Takes off DDP's wrapper too. FSDP1's stays, since it holds the shards, and clean names leave it out."""
    wrapped: Any = engines_model(model)
    return engines_model(wrapped.module) if is_a(wrapped, "DistributedDataParallel") else wrapped


def adapter_outside_a_run(module: nn.Module, group: Group | None) -> Adapter:
    """An adapter for a module that no run drives. `group` is that of its last run, if it has had one."""
    trainer = trainer_of(module)
    if trainer is not None and trainer.lightning_module is module:
        return adapter_for(trainer)
    if not (has_dtensors(module) or fsdp1_units(module)):
        return Adapter(Setup(module, module, Group.alone()))
    if group is None or (adapter := choose_adapter(Setup(module, module, group))) is None:
        raise UnsupportedError(
            f"This {type(module).__name__} is sharded, but no Trainer runs it, and no `Loop`. "
            "Pass the module that was trained, or one that is not sharded."
        )
    return adapter
