"""Hooks that torch does not offer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from lightning_ballast.patching import Around, intercepted
from lightning_ballast.strategy.versions import importing, require


def around_every_backward(around: Around) -> AbstractContextManager[None]:
    """That includes the one which a reentrant checkpoint runs, on a graph of its own, during another."""
    return intercepted(torch.autograd, "backward", around)


@contextmanager
def around_forward(module: nn.Module, around: Around) -> Iterator[None]:
    """A forward hook would not do, since a strategy sends `training_step` through the module's call, hooks and all.

    The stand-in is a real method, so that `torch.compile` traces it and a copy of the module gets its own.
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


# MERGED: DeepSpeed's stage 0 in 16-bit takes a step on zero gradients when it starts, only to allocate the
# MERGED: optimizer's state.  That step decays the weights, and leaves Adam's bias correction one step ahead
# MERGED: for the whole run.


def without_an_idle_step() -> AbstractContextManager[None]:
    """Start the engine inside this block. The optimizer then makes its state in the first step, as on any engine."""
    with importing("DeepSpeed"):
        from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    require(FP16_UnfusedOptimizer, "initialize_optimizer_states")
    return intercepted(FP16_UnfusedOptimizer, "initialize_optimizer_states", lambda *_: None)


# MERGED: Mends the load of FSDP1's optimizer state from a sharded checkpoint under hybrid sharding.  torch's
# MERGED: `load_sharded_optimizer_state_dict` cuts each moment into a chunk for every rank of the job, and
# MERGED: FSDP then gathers the chunks over the ranks of one replica alone. So a replica gets only some
# MERGED: chunks, each in a wrong place, and zeros for the rest. The files themselves are right.


def gathering_moments_from_all_ranks() -> AbstractContextManager[None]:
    """Without hybrid sharding, or for the whole tensors of a full checkpoint, it changes nothing."""
    with importing("FSDP1"):
        from torch.distributed.fsdp import _optim_utils
    require(_optim_utils, "_gather_state_dict")

    def gather(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs | {"pg": None})

    return intercepted(_optim_utils, "_gather_state_dict", gather)
