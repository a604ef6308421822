"""The true loss of a step, from what its backward passes were given."""

from typing import NamedTuple

import torch
from torch import Tensor


class LossPart(NamedTuple):
    """The true loss of one backward, and the batch that it belongs to."""

    value: Tensor
    epoch: int | None
    batch: int


class StepLoss:
    def __init__(self) -> None:
        self._waiting: list[LossPart] = []
        self._last: Tensor | None = None
        self.parts: list[LossPart] = []
        """What the last result of `take` is made of."""

    def add(self, part: LossPart) -> None:
        self._waiting.append(part)

    def take(self, *, mean: bool) -> Tensor | None:
        """The mean of the micro-batches, or the sum of a manual step's terms. Optimizers may share one backward."""
        if parts := self._waiting:
            self._last, self.parts, self._waiting = parts[0].value, parts, []
            if len(parts) > 1:
                total = torch.stack([part.value for part in parts]).sum()
                self._last = total / len(parts) if mean else total
        return self._last

    def end_batch(self) -> None:
        self._last, self.parts = None, []
