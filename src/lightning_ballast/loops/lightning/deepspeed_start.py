"""Ballast's part when `DeepSpeedStrategy` starts its engine, for which Lightning has no hook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.core import Phases, Run
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.loops.lightning import patches
from lightning_ballast.strategy.deepspeed_start import without_an_idle_step


def starting_deepspeed(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Enter it in the `setup` hook of `fit`."""

    def start(stock: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None, *rest: Any) -> Any:
        held = (each for group in optimizer.param_groups for each in group["params"]) if optimizer else ()
        frozen = {id(parameter) for parameter in held if not parameter.requires_grad}
        with without_an_idle_step():
            engine, wrapper = stock(model, optimizer, *rest)
        if frozen and wrapper is not optimizer:
            left_out = {names.clean(name): each for name, each in model.named_parameters() if id(each) in frozen}
            run.phases_of_the_host.append(_LeftOut(run, left_out))
        return engine, wrapper

    return patches.subscribed(trainer, {patches.DEEPSPEED_START: start})


class _LeftOut(Phases):
    """DeepSpeed drops from the optimizer what is frozen when it starts, so that would never train after a thaw."""

    def __init__(self, run: Run, parameters: dict[str, nn.Parameter]) -> None:
        self._run, self._parameters = run, parameters

    @override
    def before_backward(self, loss: Tensor) -> None:
        if not any(parameter.requires_grad for parameter in self._parameters.values()):
            return
        kept_frozen = self._run.flags.switched_off
        if thawed := [
            name for name, each in self._parameters.items() if each.requires_grad and name not in kept_frozen
        ]:
            raise UnsupportedError(
                f"{names.listed(thawed, 3)} were frozen when DeepSpeed started, so it will never train them, although "
                "they have `requires_grad=True` now. Leave them trainable, and freeze them with `LayerFreezer` or in "
                "`on_train_start`. If they are meant to stay frozen, leave them out of the optimizer."
            )
