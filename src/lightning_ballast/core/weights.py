"""The weight of a micro-batch's loss in its step.

With n items and the mean loss l in each micro-batch, the step's loss is sum(n l) / sum(n), over all ranks. That sum is
not known before the last backward. So each loss is multiplied by n over a constant, the sum travels in the step's
all-reduce, and one factor then corrects the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossWeight:
    """What one micro-batch's loss counts for."""

    items: Tensor
    """How many it is the mean of, on the device."""
    read_items: Callable[[], float]
    """Gives that number on the host. It waits only for what the device had to do before the batch's forward."""
    usual_items: float
    """A constant near `items`, the same throughout a step. It keeps 16-bit gradients in their range."""
    divisor: int
    """What the host divides each loss by."""

    @cached_property
    def is_empty(self) -> bool:
        """Ask after the forward, so that the device has work while the host waits."""
        return self.read_items() == 0

    @property
    def factor(self) -> Tensor:
        return self.items / self.usual_items

    def counted(self, loss: Tensor) -> Tensor:
        """The loss, or zero in place of the mean of no items, which is NaN."""
        return torch.zeros_like(loss) if self.is_empty else loss

    @contextmanager
    def weighted(self, loss: Tensor) -> Iterator[Tensor]:
        """Gives what to run the backward on. Without items that still reaches every parameter, as the engines need."""
        with ExitStack() as hooks:
            # A factor of 0 is not enough, since `sum / count` makes 0 / 0 of it.
            for node in _graph_of(loss) if self.is_empty else ():
                hooks.enter_context(node.register_prehook(_zeroed))
            yield loss * self.factor.to(loss.device, torch.promote_types(loss.dtype, torch.float32))

    def correction(self, total: Tensor, ranks: int) -> Tensor:
        """The factor for the step's gradients, from the sum of all ranks' items.

        The engine has averaged over the data-parallel ranks, and each tensor-parallel rank has counted the same
        items. Together that makes all `ranks`.
        """
        return (ranks * self.divisor * self.usual_items / total).where(total != 0, 1)


def _graph_of(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes


def _zeroed(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)
