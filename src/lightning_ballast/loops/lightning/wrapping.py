"""Keeps parameters that never train out of the engine's buckets and partitions, which are laid out when it starts."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.classes import is_a
from lightning_ballast.core import Run
from lightning_ballast.patching import intercepted, patch_for_good, switched
from lightning_ballast.strategy import Group, ShardedModel
from lightning_ballast.strategy.versions import require


def leaving_out(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Enter before the strategy's `setup`, since no hook comes between `configure_model` and the wrapping.

    FSDP needs nothing here, because it follows the flags at each forward.
    """

    def never_trained() -> list[Tensor]:
        plain = ShardedModel(trainer.lightning_module, Group.alone())
        return [plain.parameters[name] for name in run.never_trained(plain)]

    def wrap_in_ddp(wrap: Callable[..., Any], model: nn.Module) -> Any:
        with switched(never_trained(), on=False):
            return wrap(model)

    def start_deepspeed(start: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None, *rest: Any) -> Any:
        left_out = set(never_trained())
        for group in optimizer.param_groups if optimizer else ():
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            if trained and left_out.issuperset(trained):  # ZeRO fails on a group with nothing to train
                left_out.remove(min(trained, key=lambda parameter: getattr(parameter, "ds_numel", parameter.numel())))
        with switched(left_out, on=False):
            engine, wrapper = start(model, optimizer, *rest)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        _pin_flags(engine, run, trained, left_out)
        return engine, wrapper

    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return intercepted(trainer.strategy, "_setup_model_and_optimizer", start_deepspeed)
    if is_a(trainer.strategy, "DDPStrategy"):
        return intercepted(trainer.strategy, "_setup_model", wrap_in_ddp)
    return nullcontext()


def switch_off_never_trained(trainer: Trainer, run: Run) -> None:
    """Call it once the model is wrapped."""
    adapter = run.host.make_adapter()
    names = run.never_trained(adapter)
    run.flags.freeze_only(adapter, names)
    if names and is_a(trainer.strategy, "FSDPStrategy"):
        # `fit` restores the flags, and FSDP1 then refuses to save a parameter that has no optimizer state.
        parameters = [adapter.parameters[name] for name in names]
        patch_for_good(trainer.strategy, "optimizer_state", _state_without, parameters, list(trainer.optimizers))


def _state_without(frozen: list[Tensor], optimizers: list[Optimizer], state: Callable[..., Any], optimizer: Any) -> Any:
    with switched(frozen if optimizer in optimizers else (), on=False):
        return state(optimizer)


def _pin_flags(engine: Any, run: Run, trained: Collection[Tensor], left_out: Collection[Tensor]) -> None:
    """DeepSpeed saves and loads by the flags of the moment, so it gets to see those that it started with.

    ZeRO saves a parameter that it has no master for only while its flag is off, and `fit` restores the flags.
    `exclude_frozen_parameters` would drop a trained parameter that is frozen for a while.
    """

    def as_at_the_start(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with switched(left_out, on=False), switched(trained, on=True):
            return method(*args, **kwargs)

    for_saves, for_loads = ("_get_zero_frozen_param_attributes", "module_state_dict"), "load_module_state_dict"
    require(engine, *for_saves, for_loads)  # No adapter has checked the engine yet.
    run.cleanup.enter_context(intercepted(engine, for_loads, as_at_the_start))
    for name in for_saves:  # These last, for a save after `fit`.
        patch_for_good(engine, name, as_at_the_start)
