"""Copies of buffers, to undo what a forward writes to them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_ballast.shardwise import foreach
from lightning_ballast.strategy import Shard


class BufferCopies:
    """They lie beside the buffers. A buffer that has changed its shape is left as it is."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._shards = list(shards)
        self._copies: list[Tensor] = []
        self._seen: list[tuple[Tensor, int]] = []

    @torch.no_grad()
    def take(self) -> None:
        lives = [shard.read() for shard in self._shards]
        if list(map(_kind, lives)) != list(map(_kind, self._copies)):
            self._copies = [live.detach().clone() for live in lives]
        else:
            foreach.copy_(zip(self._copies, lives, strict=True))

    def put_back(self) -> None:
        for shard, copy in zip(self._shards, self._copies, strict=True):
            if (live := shard.read()).shape == copy.shape:
                live.data.copy_(copy)

    def put_back_written(self) -> None:
        """Only what was replaced or changed in place since `watch`: DDP's broadcast of rank 0's values is neither."""
        for shard, copy, (tensor, version) in zip(self._shards, self._copies, self._seen, strict=True):
            live = shard.read()
            if (live is not tensor or _version(live) != version) and live.shape == copy.shape:
                live.data.copy_(copy)

    def watch(self) -> None:
        self._seen = [(live := shard.read(), _version(live)) for shard in self._shards]


def _kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
