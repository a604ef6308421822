"""Ballast's part when a strategy starts its engine, which then lays out its buckets and partitions for good."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.core import Phases, Run
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.patching import switched
from lightning_ballast.strategy import Group, ShardedModel
from lightning_ballast.strategy.patches import without_an_idle_step


def starting_deepspeed(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Keeps DeepSpeed from an idle step, and notes what it will never train. Enter it in the `setup` hook of `fit`."""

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


def leaving_out(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Keeps parameters that never train out of DDP's buckets and DeepSpeed's partitions.

    Enter it before the strategy's `setup`. FSDP needs nothing here, because it follows the flags at each forward.
    """

    def never_trained() -> list[Tensor]:
        plain = ShardedModel(trainer.lightning_module, Group.alone())
        return [plain.parameters[name] for name in run.never_trained(plain)]

    def wrap_in_ddp(wrap: Callable[..., Any], model: nn.Module) -> Any:
        with switched(() if run.started else never_trained(), on=False):  # A later wrapping goes by the flags.
            return wrap(model)

    def start_deepspeed(start: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None, *rest: Any) -> Any:
        left_out = set(never_trained())
        for group in optimizer.param_groups if optimizer else ():
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            if trained and left_out.issuperset(trained):  # ZeRO fails on a group with nothing to train.
                left_out.remove(min(trained, key=lambda parameter: getattr(parameter, "ds_numel", parameter.numel())))
        with switched(left_out, on=False):
            engine, wrapper = start(model, optimizer, *rest)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        run.cleanup.enter_context(_pinning_flags(trainer, engine, trained, left_out))
        return engine, wrapper

    return patches.subscribed(trainer, {patches.DEEPSPEED_START: start_deepspeed, patches.DDP_START: wrap_in_ddp})


def switch_off_never_trained(trainer: Trainer, run: Run) -> None:
    """Freezes the parameters that never train. Call it once the model is wrapped."""
    adapter = run.host.make_adapter()
    names = run.never_trained(adapter)
    run.flags.freeze_only(adapter, names)
    if names:
        # `fit` restores the flags, and FSDP1 then refuses to save a parameter that has no optimizer state.
        parameters = [adapter.parameters[name] for name in names]
        patches.subscribe_for_good(trainer, patches.FSDP_MOMENTS, _state_without, parameters, list(trainer.optimizers))


def bring_partitioned_module_back(trainer: Trainer) -> None:
    """Moves a module back to the device, so that ZeRO-3 can run it a second time.

    Lightning moves a module to the host when a run ends, and DeepSpeed moves none back that ZeRO-3 has partitioned. The
    partitions stay where they are. What moves is the buffers, and each weight's placeholder, whose device is where
    DeepSpeed gathers that weight.
    """
    module, device = trainer.lightning_module, trainer.strategy.root_device
    if any(hasattr(weight, "ds_id") and weight.device.type != device.type for weight in module.parameters()):
        module.to(device)


def _state_without(frozen: list[Tensor], optimizers: list[Optimizer], state: Callable[..., Any], optimizer: Any) -> Any:
    with switched(frozen if optimizer in optimizers else (), on=False):
        return state(optimizer)


def _pinning_flags(
    trainer: Trainer, engine: Any, trained: Collection[Tensor], left_out: Collection[Tensor]
) -> AbstractContextManager[None]:
    """Shows DeepSpeed the flags that it started with, since it saves and loads by those of the moment.

    ZeRO saves a parameter that it has no master for only while its flag is off, and `fit` restores the flags.
    `exclude_frozen_parameters` would drop a trained parameter that is frozen for a while.
    """

    def as_at_the_start(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with switched(left_out, on=False), switched(trained, on=True):
            return method(*args, **kwargs)

    for patch in patches.ENGINE_SAVES:
        patches.subscribe_for_good(trainer, patch, as_at_the_start, only=engine)
    return patches.subscribed(trainer, {patches.ENGINE_LOAD: as_at_the_start}, only=engine)


class _LeftOut(Phases):
    """Refuses the thaw of what was frozen when DeepSpeed started, since it has dropped that from the optimizer."""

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
