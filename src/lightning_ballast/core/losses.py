"""The true loss of a step, from what its backward passes were given."""

import torch
from torch import Tensor


class StepLoss:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._last: Tensor | None = None

    def add(self, loss: Tensor) -> None:
        self._parts.append(loss)

    def take(self, *, mean: bool) -> Tensor | None:
        """The mean of the micro-batches, or the sum of a manual step's terms. Optimizers may share one backward."""
        if self._parts:
            total = self._parts[0] if len(self._parts) == 1 else torch.stack(self._parts).sum()
            self._last, self._parts = total / len(self._parts) if mean else total, []
        return self._last

    def end_batch(self) -> None:
        self._last = None
