"""Finds out cheaply which weights have changed. Version counters would miss a write through `.data`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_ballast.strategy.blanks import is_plain
from lightning_ballast.strategy.shard import Shard

_ELEMENTS = 256
"""How many of each tensor are compared. A change to a few rows of a large tensor may go unseen."""


class Sample:
    """Evenly spaced elements of this rank's shards, as they were when it was made."""

    def __init__(self, shards: Iterable[Shard], device: torch.device) -> None:
        self._shards, self._device = [shard for shard in shards if is_plain(shard.read())], device
        self._pieces = self._read()

    def changed(self) -> list[str]:
        """It makes the host wait for the device, and needs no other rank."""
        now = self._read()
        if not now or torch.equal(torch.cat(now), torch.cat(self._pieces)):
            return []
        compared = zip(self._shards, self._pieces, now, strict=True)
        return [shard.name for shard, before, after in compared if not torch.equal(before, after)]

    def _read(self) -> list[Tensor]:
        return [self._pick(shard.read()) for shard in self._shards]

    def _pick(self, tensor: Tensor | None) -> Tensor:
        flat = tensor.data.reshape(-1) if tensor is not None and is_plain(tensor) else torch.empty(0)
        # An odd stride does not stay in one column of a matrix whose width is a power of two.
        values = flat[:: (len(flat) // _ELEMENTS) | 1]
        return values.new_empty(len(values)).copy_(values).view(torch.uint8).to(self._device)
