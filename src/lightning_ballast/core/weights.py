"""The weight of a micro-batch's loss in its step.

With n items and the mean loss l in each micro-batch, the step's loss is sum(n l) / sum(n), over all ranks. That sum is
not known before the last backward. So each loss is multiplied by n over a constant, the sum travels in the step's
all-reduce, and one factor then corrects the gradients.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

_Gradients = tuple[Tensor | None, ...]
_MOST_ELEMENTS, _LEVELS = 2**20, 3
"""The end of a graph: the scalars behind the loss, and so many further levels of tensors up to this size."""


@dataclass(frozen=True)
class LossWeight:
    """What one micro-batch's loss counts for."""

    items: Tensor
    """How many it is the mean of, on the device."""
    is_empty: bool | None
    """Whether there are none, or None if only the device knows."""
    usual_items: float
    """A constant near `items`, the same throughout a step. It keeps 16-bit gradients in their range."""
    divisor: int
    """What the host divides each loss by."""

    @property
    def factor(self) -> Tensor:
        return self.items / self.usual_items

    def counted(self, loss: Tensor) -> Tensor:
        """The loss, or zero in place of the mean of no items, which is NaN."""
        return loss if self.is_empty is False else loss.where(self.items != 0, 0)

    @contextmanager
    def weighted(self, loss: Tensor) -> Iterator[Tensor]:
        """Gives what to run the backward on. Without items that still reaches every parameter, as the engines need."""
        with ExitStack() as hooks:
            if self.is_empty is not False:
                _Muting(self, hooks).hook(loss.grad_fn, math.inf if self.is_empty else _LEVELS)
            yield loss * self.factor.to(loss.device, torch.promote_types(loss.dtype, torch.float32))

    def correction(self, total: Tensor, ranks: int) -> Tensor:
        """The factor for the step's gradients, from the sum of all ranks' items.

        The engine has averaged over the data-parallel ranks, and each tensor-parallel rank has counted the same
        items. Together that makes all `ranks`.
        """
        return (ranks * self.divisor * self.usual_items / total).where(total != 0, 1)


class _Muting:
    """Zeroes what flows back from a loss without items. A factor of 0 does not, since `sum / count` makes 0 / 0 of it.

    If the host knows that there are none, every node is muted. Otherwise each step pays for this, so it covers only the
    end of the graph, where a mean is taken.
    """

    def __init__(self, weight: LossWeight, hooks: ExitStack) -> None:
        self._is_known, self._has_items, self._hooks = bool(weight.is_empty), weight.items != 0, hooks
        self._hooked: set[Any] = {None}

    def hook(self, node: Any, levels: float) -> None:
        if node not in self._hooked:
            self._hooked.add(node)
            self._hooks.enter_context(node.register_prehook(partial(self._before, node, levels)))

    def _before(self, node: Any, levels: float, gradients: _Gradients) -> _Gradients:
        """Goes on to the next nodes only now, since only a gradient tells how large a node's tensors are."""
        size = min((each.numel() for each in gradients if each is not None), default=0)
        if size == 1 and isinstance(node, BackwardCFunction) and not self._is_known:
            self._hooks.enter_context(node.register_hook(partial(self._after_a_custom_function, node, levels)))
            return gradients
        if size > _MOST_ELEMENTS and not self._is_known:
            return gradients
        if levels := levels - (size > 1):
            for following, _ in node.next_functions:
                self.hook(following, levels)
        return self._muted(gradients)

    def _after_a_custom_function(self, node: Any, levels: float, outgoing: _Gradients, _: _Gradients) -> _Gradients:
        """Compiled code or a fused loss takes the mean inside. An engine's wrapper only passes the loss on."""
        for (following, _index), gradient in zip(node.next_functions, outgoing, strict=True):
            if gradient is not None and gradient.numel() == 1:
                self.hook(following, levels)
        return self._muted(outgoing)

    def _muted(self, gradients: _Gradients) -> _Gradients:
        return tuple(None if each is None else self._zeroed_if_empty(each) for each in gradients)

    def _zeroed_if_empty(self, gradient: Tensor) -> Tensor:
        if self._is_known:
            return torch.zeros_like(gradient)
        can_choose = gradient.layout == torch.strided and gradient.device == self._has_items.device
        return gradient.where(self._has_items, 0) if can_choose else gradient
