"""Looks into autograd's graphs, and drops compiled ones."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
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


def freeing_new_graphs() -> Callable[[Tensor], None]:
    """Returns a function that frees what the graph behind a loss has saved, as a backward would.

    It spares the nodes that exist by now, through which training may still have to go.
    """
    first = torch.autograd._get_sequence_nr()

    @torch.compiler.disable
    def free(loss: Tensor) -> None:
        for node in nodes_behind(loss):
            for name in _saved_by(node.__class__) if node._sequence_nr() >= first else ():
                with suppress(RuntimeError):  # It is None or already freed, or a checkpoint has its own hooks on it.
                    for saved in held if isinstance(held := getattr(node, name), tuple) else (held,):
                        with suppress(RuntimeError):
                            saved.register_hooks(lambda _: None, _refuse_freed)

    return free


@lru_cache(maxsize=512)
def _saved_by(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _refuse_freed(_: None) -> Tensor:
    raise RuntimeError("it goes through a graph again after that graph's backward")


def has_compiled_code() -> bool:
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.convert_frame.input_codes.seen)


def forget_compiled_code() -> None:
    """Every compiled function is traced again at its next call."""
    if has_compiled_code():
        torch._dynamo.reset_code_caches()


def inside_custom_function() -> bool:
    """Whether this is the forward of an autograd Function, such as a reentrant checkpoint, and no plain `no_grad`."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
