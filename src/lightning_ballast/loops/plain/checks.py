"""What a `Loop` cannot run, it refuses by name when it is made."""

from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_ballast.classes import is_a
from lightning_ballast.core import SavedFeature, Saving
from lightning_ballast.core.stopping import Stopping
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.loops.lightning import LightningHooks


def checked_callbacks(callbacks: list[Any]) -> list[LightningHooks]:
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, LightningHooks):
            raise UnsupportedError(
                f"`lb.Loop` cannot run {name}, which is none of Ballast's callbacks. Call it from your loop, or "
                "derive it from `lb.StepCallback`."
            )
        if lacking := [kind for kind in callback.needs if kind not in (Saving, Stopping)]:
            raise UnsupportedError(
                f"`lb.Loop` cannot run {name}, which needs {lacking[0].purpose}. Remove it, or use a Trainer."
            )
        if hooks := [hook for hook in dir(callback) if hook.startswith("on_") and _is_the_users(callback, hook)]:
            raise UnsupportedError(
                f"`lb.Loop` would never call {name}'s `{hooks[0]}`, which is a hook of Lightning's. Move its work "
                "to a phase of `lb.StepCallback`, or use a Trainer."
            )
    keys = [callback.state_key for callback in callbacks if isinstance(callback, SavedFeature) or callback.state_dict()]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ConfigurationError(f"Two callbacks would be saved as {twice[0]!r}. Remove one, or give an EMA a `name`.")
    return callbacks


def checked_optimizers(given: list[Any]) -> list[Optimizer]:
    optimizers = [each.optimizer if is_a(each, "_FabricOptimizer") else each for each in given]
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise ConfigurationError(f"`optimizer` must be an optimizer or a list of them; got {given!r}.")
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise UnsupportedError("`lb.Loop` cannot run L-BFGS, which needs a closure. Use a Trainer.")
    return optimizers


def check_fabric(model: nn.Module, fabric: Any, scaler: GradScaler | None) -> None:
    if is_a(model, "_FabricModule") != (fabric is not None):
        raise ConfigurationError(
            "`fabric=fabric` and a model that `fabric.setup` has returned go together. Pass both, or neither."
        )
    if fabric is not None and scaler is not None:
        raise ConfigurationError("Fabric has its own loss scaler. Remove `scaler`, and use `precision='16-mixed'`.")


def _is_the_users(callback: object, hook: str) -> bool:
    return getattr(type(callback), hook, None) is not getattr(LightningHooks, hook, None) and hasattr(
        LightningHooks, hook
    )
