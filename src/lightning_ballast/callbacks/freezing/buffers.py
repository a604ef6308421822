"""Copies of frozen buffers, to undo what a forward writes to them."""

from collections.abc import Iterable

from torch import Tensor

from lightning_ballast.strategy import Shard
from lightning_ballast.strategy.blanks import Blank, is_plain


class FrozenBuffers:
    """The copies lie beside the buffers. One that changes its shape, as a cache does, is left as it is."""

    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self._copies = [(shard, shard.read().detach().clone()) for shard in shards if is_plain(shard.read())]
        self._seen: list[tuple[Tensor, int]] = []

    def watch(self) -> None:
        self._seen = [(live := shard.read(), _version(live)) for shard, _ in self._copies]

    def put_back(self) -> None:
        for shard, copy in self._copies:
            _write(shard.read(), copy)

    def put_back_written(self) -> None:
        """Only what was replaced or changed in place since `watch`: DDP's broadcast of rank 0's values is neither."""
        for (shard, copy), (tensor, version) in zip(self._copies, self._seen, strict=True):
            if (live := shard.read()) is not tensor or _version(live) != version:
                _write(live, copy)


def _write(live: Tensor, copy: Tensor) -> None:
    if Blank.of(copy).fits(live):
        live.data.copy_(copy)


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version
