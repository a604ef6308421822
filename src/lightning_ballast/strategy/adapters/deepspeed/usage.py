"""ZeRO packs the gradients that each rank has into buckets, which must then match."""

from torch import Tensor
from typing_extensions import override

from lightning_ballast.strategy.interface import Adapter
from lightning_ballast.strategy.usage import Impasse, Usage


class ZeroUsage(Usage):
    def __init__(self, adapter: Adapter, *, reduces_each_backward: bool) -> None:
        super().__init__(adapter)
        self._reduces_each_backward = reduces_each_backward
        self._unreduced: set[str] = set()

    @override
    def before_backward(self, loss: Tensor) -> Impasse | None:
        super().before_backward(loss)
        self._unreduced |= self._predict(loss)
        if not (self._reduces_each_backward or self._adapter.at_boundary()):
            return None
        used, self._unreduced = self._unreduced, set()
        return self._mismatch(
            used,
            ([name] for name in self._adapter.weights),
            "ZeRO reduces the gradients that each rank has, and their sizes would not match. "
            "Make each of them reach the loss on every rank, if need be multiplied by 0.",
        )
