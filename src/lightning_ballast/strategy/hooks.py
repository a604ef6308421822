"""Hooks that torch does not offer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from lightning_ballast.patching import Around, intercepted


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
