"""ZeRO packs the gradients that each rank has into buckets, which must then match."""

from collections.abc import Callable

from torch import Tensor
from typing_extensions import override

from lightning_ballast.strategy.model import ShardedModel
from lightning_ballast.strategy.usage import Deadlock, Usage


class ZeroUsage(Usage):
    def __init__(self, model: ShardedModel, *, reduces_now: Callable[[], bool]) -> None:
        super().__init__(model)
        self._reduces_now = reduces_now
        self._unreduced: set[str] = set()

    @override
    def before_backward(self, loss: Tensor) -> Deadlock | None:
        super().before_backward(loss)
        self._unreduced |= self._predict(loss)
        if not self._reduces_now():
            return None
        used, self._unreduced = self._unreduced, set()
        return self._mismatch(
            used,
            ([name] for name in self._model.weights),
            "ZeRO reduces the gradients that each rank has, and their sizes would not match. "
            "Make each of them reach the loss on every rank, if need be multiplied by 0.",
        )
