"""Follows a forward and its backward, and notes the first value that is not finite."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ballast import names
from lightning_ballast.core.captures import tensors_in
from lightning_ballast.graphs import nodes_behind
from lightning_ballast.strategy.patches import around_every_backward
from lightning_ballast.strategy.shard import local_values

_OUTSIDE_ALL_MODULES = "training_step"
_MADE_BY = "ballast/module"


@dataclass(frozen=True)
class Origin:
    """Where the first value arose that is not finite."""

    stage: Literal["input", "forward", "loss", "backward"]
    module: str
    position: float
    """The forwards and gradients finished by then. Of ranks that exchange values, the first to fail has the fewest."""
    caller: str | None = None
    """If the module was handed a bad value, this is the module that called it."""


class Trace:
    """Measures this rank's own gradients, before any reduction. With a `module`, it also checks all values in that."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._running: list[tuple[str, bool]] = [(_OUTSIDE_ALL_MODULES, False)]
        """The modules whose forward is under way, each with whether its input was bad."""
        self._position = 0
        self._end_of_forward = math.inf
        self._in_forward: Origin | None = None
        self._in_backward: Origin | None = None
        self.squared_norm = 0.0

    def origin(self, *, batch_is_bad: bool, loss_is_bad: bool) -> Origin | None:
        """Returns where the fault began, if there is one.

        A NaN that reaches neither the loss nor a gradient is no fault: it may mark a missing label.
        """
        first = self._in_forward
        if not loss_is_bad:
            return None if math.isfinite(self.squared_norm) else self._in_backward
        if batch_is_bad and (first is None or first.caller is not None):
            return Origin("input", "input", 0)
        return first or Origin("loss", _OUTSIDE_ALL_MODULES, self._end_of_forward)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(around_every_backward(self._backward))
            parts = {part: name for name, part in names.named_modules(self._module) if name} if self._module else {}
            for part, name in parts.items():
                if not isinstance(part, Metric | torch.jit.ScriptModule):
                    enter = partial(self._enter, name)
                    hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(part.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, *inputs: Any) -> None:
        _label(inputs, self._running[-1][0])
        self._running.append((name, is_bad(inputs)))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        name, had_bad_input = self._running.pop()
        _label(output, name)
        self._position += 1
        if is_bad(output) and self._in_forward is None:
            # Containers only hand their input on, so the caller is the innermost module that got a good one.
            caller = next(outer for outer, was_bad in reversed(self._running) if not was_bad)
            self._in_forward = Origin("forward", name, self._position, caller if had_bad_input else None)

    def _backward(self, backward: Callable[..., None], roots: Any, *args: Any, **kwargs: Any) -> None:
        self._end_of_forward = min(self._end_of_forward, self._position + 0.5)
        self._position += 1
        with ExitStack() as hooks:
            for node in {node for root in tensors_in(roots) for node in nodes_behind(root)}:
                if self._module is not None and not isinstance(getattr(node, "variable", None), nn.Parameter):
                    module = node.metadata.get(_MADE_BY, _OUTSIDE_ALL_MODULES)
                    hooks.enter_context(node.register_hook(partial(self._after_node, module)))
            backward(roots, *args, **kwargs)

    def _after_node(self, module: str, gradients: Any, _: Any) -> None:
        if self._in_backward is None and is_bad(gradients, may_be_a_mask=False):
            self._in_backward = Origin("backward", module, self._position)

    def see_gradient(self, gradients: tuple[Tensor | None]) -> None:
        self._position += 1
        for values in map(_values, tensors_in(gradients)):
            wide = torch.promote_types(values.dtype, torch.float32)
            self.squared_norm += torch.linalg.vector_norm(values, dtype=wide).square().item()


def is_bad(value: Any, *, may_be_a_mask: bool = True) -> bool:
    """Whether it holds a NaN or an infinity. Minus infinity in a tensor that has no gradient is taken for a mask."""
    for tensor in tensors_in(value):
        if (tensor.is_floating_point() or tensor.is_complex()) and (values := _values(tensor)).numel():
            # Unlike `isfinite`, this needs no further memory of the tensor's size. A NaN shows in both bounds.
            low, high = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).aminmax()
            is_a_mask = may_be_a_mask and not (tensor.requires_grad or tensor.is_complex())
            if not (high < math.inf and (is_a_mask or low > -math.inf)):
                return True
    return False


def _label(value: Any, module: str) -> None:
    """Marks the nodes behind a value as made by this module, unless another has claimed them."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(value)]
    while waiting:
        node = waiting.pop()
        if node is not None and not hasattr(node, "variable") and _MADE_BY not in node.metadata:
            node.metadata[_MADE_BY] = module
            waiting.extend(earlier for earlier, _ in node.next_functions)


def _values(tensor: Tensor) -> Tensor:
    """This rank's elements, as a dense tensor that the kernels take."""
    local = local_values(tensor.detach())
    if local.layout != torch.strided or local.is_nested:
        local = local.coalesce().values() if local.is_sparse else local.values()
    return local.float() if local.element_size() == 1 else local
