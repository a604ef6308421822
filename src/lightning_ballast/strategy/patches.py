"""Patches of torch and DeepSpeed that last for one block: hooks that they lack, and mends of their faults."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from lightning_ballast.patching import Around, ModuleHook, intercepted
from lightning_ballast.strategy.versions import importing, require


def around_every_backward(around: Around) -> AbstractContextManager[None]:
    """Wraps each backward, even the one that a reentrant checkpoint runs, on a graph of its own, during another."""
    return intercepted(torch.autograd, "backward", around)


@contextmanager
def around_forward(module: nn.Module, around: Around) -> Iterator[None]:
    """Wraps a module's `forward` in a real method, which `torch.compile` traces and a copy of the module gets too.

    A forward hook would not do, since a strategy sends `training_step` through the module's call, hooks and all.
    """
    own, inner = vars(module).get("forward"), module.forward

    @wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs) if self is module else type(self).forward(self, *args, **kwargs)

    vars(module)["forward"] = MethodType(forward, module)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def before_each_call(module: nn.Module, action: Callable[[], None]) -> Iterator[None]:
    """Inside the block, a call of `module` first calls `action()`, unless compiled code makes that call.

    A forward hook would not do. TorchScript fails on it, each copy of the module would keep it, and `module.compile()`
    would compile it away. So this takes the place that `module.compile()` fills.
    """
    if not isinstance(call := vars(module).get("_compiled_call_impl"), _WatchedCall):
        call = _WatchedCall(module)
    call.hooks.append(hook := ModuleHook(action))
    try:
        yield
    finally:
        call.hooks.remove(hook)
        if not call.hooks:
            call.take_off(module)


class _WatchedCall:
    """Stands in the place of a module's compiled call, once for all that watch the module."""

    def __init__(self, module: nn.Module) -> None:
        from torch._dynamo.decorators import skip_code

        skip_code(_WatchedCall.__call__.__code__)  # The compiler then starts at the forward, as it does in a step.
        require(module, "_call_impl", "_compiled_call_impl")
        self.hooks: list[ModuleHook] = []
        self._call = module._compiled_call_impl or module._call_impl
        unscripted = [*getattr(module, "__jit_ignored_attributes__", ()), "_compiled_call_impl"]
        self._added = {"_compiled_call_impl": self, "__jit_ignored_attributes__": unscripted}
        self._replaced = {name: vars(module)[name] for name in self._added if name in vars(module)}
        vars(module).update(self._added)

    def take_off(self, module: nn.Module) -> None:
        for name, value in self._added.items():
            if vars(module).get(name) == value:  # The user may have compiled the module since.
                del vars(module)[name]
                if name in self._replaced:
                    vars(module)[name] = self._replaced[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook()
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets None, which stands for the ordinary call."""
        return type(None), ()


def without_an_idle_step() -> AbstractContextManager[None]:
    """Keeps DeepSpeed's stage 0 in 16-bit from stepping on zero gradients. Start the engine inside this block.

    That step only allocates the optimizer's state, but it decays the weights and leaves Adam's bias correction one step
    ahead for the whole run. deepspeedai/DeepSpeed#5104 took the same step out of ZeRO's stages 1 to 3.
    """
    with importing("DeepSpeed"):
        from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    require(FP16_UnfusedOptimizer, "initialize_optimizer_states")
    return intercepted(FP16_UnfusedOptimizer, "initialize_optimizer_states", lambda *_: None)


def gathering_moments_from_all_ranks() -> AbstractContextManager[None]:
    """Mends the load of FSDP1's optimizer state from a sharded checkpoint under hybrid sharding.

    torch's `load_sharded_optimizer_state_dict` cuts each moment into a chunk for every rank of the job, and FSDP then
    gathers the chunks over the ranks of one replica alone. So a replica gets only some chunks, each in a wrong place,
    and zeros for the rest. The files themselves are right. For any other load, this patch changes nothing.
    """
    with importing("FSDP1"):
        from torch.distributed.fsdp import _optim_utils
    require(_optim_utils, "_gather_state_dict")

    def gather(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs | {"pg": None})

    return intercepted(_optim_utils, "_gather_state_dict", gather)
