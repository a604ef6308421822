"""Copies of frozen buffers, to undo what a forward writes to them."""

from collections.abc import Collection

from torch import Tensor

from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.blanks import Blank, is_plain
from lightning_ballast.strategy.large_buffers import is_large


class FrozenBuffers:
    """A buffer that changes its shape, as a cache does, is left as it is."""

    def __init__(self, adapter: Adapter, frozen: Collection[str] = ()) -> None:
        shards = adapter.buffers.items() if frozen else ()
        self._shards = {name: shard for name, shard in shards if name in frozen and is_plain(shard.read())}
        lives = {name: shard.read().detach() for name, shard in self._shards.items()}
        self._blanks = {name: Blank.of(live) for name, live in lives.items()}
        self._small = {name: live.clone() for name, live in lives.items() if not is_large(live)}
        self._large_buffers = adapter.large_buffers
        self._large = self._large_buffers.copies_of({name: live for name, live in lives.items() if is_large(live)})
        self._seen: list[tuple[Tensor, int]] = []

    def watch(self) -> None:
        self._seen = [(live := shard.read(), _version(live)) for shard in self._shards.values()]

    def put_back(self) -> None:
        self._write({name: shard.read() for name, shard in self._shards.items()})

    def put_back_written(self) -> None:
        """Only what was replaced or changed in place since `watch`: DDP's broadcast of rank 0's values is neither."""
        written = {
            name: live
            for (name, shard), (tensor, version) in zip(self._shards.items(), self._seen, strict=True)
            if (live := shard.read()) is not tensor or _version(live) != version
        }
        if written:
            self._write(written)

    def _write(self, lives: dict[str, Tensor]) -> None:
        fitting = {name: live for name, live in lives.items() if self._blanks[name].fits(live)}
        for name in fitting.keys() & self._small.keys():
            fitting.pop(name).data.copy_(self._small[name])
        self._large_buffers.put_back(fitting, self._large)


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version
