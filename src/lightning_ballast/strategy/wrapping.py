"""Keeps parameters that never train out of the engine's buckets and partitions, which are laid out when it starts."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.frameworks import is_a
from lightning_ballast.patching import intercepted, switched
from lightning_ballast.strategy.adapters.replicated import ReplicatedAdapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter
from lightning_ballast.strategy.versions import require


def leaving_out(trainer: Trainer, select: Callable[[Adapter], Collection[str]]) -> AbstractContextManager[None]:
    """Enter before the strategy's `setup`: no hook comes between `configure_model` and the wrapping.

    `select` gets the finished, unwrapped model. FSDP needs nothing, since it follows the flags at each forward.
    """

    def chosen() -> list[Tensor]:
        plain = ReplicatedAdapter(trainer.lightning_module, Group(0, 1, torch.device("cpu")))
        return [plain.parameters[name] for name in select(plain)]

    def wrap_in_ddp(wrap: Callable[..., Any], model: nn.Module) -> Any:
        with switched(chosen(), on=False):
            return wrap(model)

    def start_deepspeed(start: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None, *rest: Any) -> Any:
        left_out = set(chosen())
        for group in optimizer.param_groups if optimizer else ():
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            if trained and left_out.issuperset(trained):  # ZeRO fails on a group with nothing to train
                left_out.remove(min(trained, key=lambda parameter: getattr(parameter, "ds_numel", parameter.numel())))
        with switched(left_out, on=False):
            engine, wrapper = start(model, optimizer, *rest)
            _pin_flags(engine, [parameter for parameter in model.parameters() if parameter.requires_grad], left_out)
        return engine, wrapper

    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return intercepted(trainer.strategy, "_setup_model_and_optimizer", start_deepspeed)
    if is_a(trainer.strategy, "DDPStrategy"):
        return intercepted(trainer.strategy, "_setup_model", wrap_in_ddp)
    return nullcontext()


def _pin_flags(engine: Any, trained: Collection[Tensor], left_out: Collection[Tensor]) -> None:
    """DeepSpeed saves and loads by the flags of the moment, so it gets to see those that it started with.

    ZeRO saves a parameter that it has no master for only while its flag is off, and `fit` restores the flags.
    `exclude_frozen_parameters` would drop a trained parameter that is frozen for a while.
    """

    def as_at_the_start(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with switched(left_out, on=False), switched(trained, on=True):
            return method(*args, **kwargs)

    for name in ("_get_zero_frozen_param_attributes", "module_state_dict", "load_module_state_dict"):
        require(engine, name)  # no adapter has checked the engine yet
        setattr(engine, name, partial(as_at_the_start, getattr(engine, name)))
