"""Looks into autograd's graphs, and drops compiled ones."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Yields each node that the backward of `loss` would run, once. A leaf's node has the tensor as `variable`."""
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        following = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= following
        waiting.extend(following)


def has_compiled_code() -> bool:
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.convert_frame.input_codes.seen)


def forget_compiled_code() -> None:
    """Every compiled function is traced again at its next call."""
    if has_compiled_code():
        torch._dynamo.reset_code_caches()


def inside_custom_function() -> bool:
    """Whether this is the forward of an autograd Function, such as a reentrant checkpoint, and no plain `no_grad`."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
