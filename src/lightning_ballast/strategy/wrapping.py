"""Keeps parameters that never train out of the engine's buckets and partitions, which are laid out when it starts."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.frameworks import is_a
from lightning_ballast.patching import intercepted, switched_off
from lightning_ballast.strategy.adapters.replicated import ReplicatedAdapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter


def leaving_out(trainer: Trainer, select: Callable[[Adapter], Collection[str]]) -> AbstractContextManager[None]:
    """Enter before the strategy's `setup`: no hook comes between `configure_model` and the wrapping.

    `select` gets the finished, unwrapped model. FSDP needs nothing, since it follows the flags at each forward.
    """

    def chosen() -> list[Tensor]:
        plain = ReplicatedAdapter(trainer.lightning_module, Group(0, 1, torch.device("cpu")))
        return [plain.parameters[name] for name in select(plain)]

    def wrap_in_ddp(wrap: Callable[..., Any], model: nn.Module) -> Any:
        with switched_off(chosen()):
            return wrap(model)

    def start_deepspeed(start: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None, *rest: Any) -> Any:
        left_out = set(chosen())
        for group in optimizer.param_groups if optimizer else ():
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            if trained and left_out.issuperset(trained):  # ZeRO fails on a group with nothing to train
                left_out.remove(min(trained, key=lambda parameter: getattr(parameter, "ds_numel", parameter.numel())))
        with switched_off(left_out):
            engine, wrapper = start(model, optimizer, *rest)
        _keep_saving(engine, left_out)
        return engine, wrapper

    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return intercepted(trainer.strategy, "_setup_model_and_optimizer", start_deepspeed)
    if is_a(trainer.strategy, "DDPStrategy"):
        return intercepted(trainer.strategy, "_setup_model", wrap_in_ddp)
    return nullcontext()


def _keep_saving(engine: Any, left_out: Collection[Tensor]) -> None:
    """ZeRO saves a parameter that it has no master for only while its flag is off, and `fit` restores the flags."""
    find_frozen = engine._get_zero_frozen_param_attributes

    def find_frozen_and_left_out(*args: Any) -> Any:
        with switched_off(left_out):
            return find_frozen(*args)

    engine._get_zero_frozen_param_attributes = find_frozen_and_left_out
