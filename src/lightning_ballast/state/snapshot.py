"""A copy of the training state, in host memory or a file. Each rank keeps its own values, and a share of the rest."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path

import torch
from torch import Tensor

from lightning_ballast.errors import StorageError
from lightning_ballast.files import bytes_of
from lightning_ballast.shardwise.offload import Offload
from lightning_ballast.shardwise.transfer import Part, buckets, redistribute, share_out
from lightning_ballast.state.parts import Rewindable, StateView
from lightning_ballast.strategy import Adapter, Group, Layout, Shard


class Share:
    """What falls to this rank of a state's large tensors. It holds none of them."""

    def __init__(self, state: Rewindable, view: StateView, group: Group) -> None:
        tensors, replicated = view.tensors, set(state.replicated_tensors() if group.size > 1 else ())
        self.signature = view.signature
        """It serves for as long as that stays the same."""
        shared = [Shard(k, Layout.whole(t.shape, group), t.detach) for k, t in tensors.items() if k in replicated]
        self.layouts = share_out([shard for shard in shared if shard.layout.numel], group)
        """How the replicated tensors are shared out."""
        self.keys = [key for key in tensors if _has_some(self.layouts.get(key))]
        self._cuts = {key: layout for key, layout in self.layouts.items() if layout.ranges}
        self.nbytes = sum(tensor.nbytes for tensor in self.of(tensors))

    def of(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """The values of the `keys`."""
        return [self._cuts[key].cut(tensors[key].data) if key in self._cuts else tensors[key] for key in self.keys]


class Snapshot:
    """A copy of a state at one step, with its large tensors in a store."""

    @torch.no_grad()
    def __init__(
        self, state: Rewindable, adapter: Adapter, store: "SnapshotStore", step: int, earlier: Share | None
    ) -> None:
        """Takes it, with no other rank. An `earlier` snapshot's share saves most of the time, if it still fits."""
        self.step, self.store, self._state, self._adapter = step, store, state, adapter
        view = state.view()
        self._mark = view.mark
        self.share = earlier if earlier and earlier.signature == view.signature else Share(state, view, adapter.group)
        store.write(self.share.keys, self.share.of(view.tensors))

    def restore(self) -> None:
        """Puts the state back. Call it on all ranks."""
        with self._adapter.edit_weights():
            self._state.rewind(self._mark)
            self._fill(self._state.large_tensors())  # They lack an optimizer that has been replaced since.

    def restore_tensors(self, keys: Collection[str]) -> None:
        """Puts back the large tensors that have these keys, and nothing else. Call it on all ranks."""
        with self._adapter.edit_weights():
            self._fill({key: tensor for key, tensor in self._state.large_tensors().items() if key in keys})

    def values_of(self, part: str) -> Iterator[tuple[str, Tensor]]:
        """This rank's share of each tensor of one part, under that part's own key."""
        for key in self.share.keys:
            if key.startswith(f"{part}/"):
                yield key.removeprefix(f"{part}/"), self.store.read(key)

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        layouts, group = self.share.layouts, self._adapter.group
        for key in self.share.keys:
            if key in tensors and key not in layouts:
                tensors[key].data.copy_(self.store.read(key))
        shared = [key for key in layouts if key in tensors]
        for bucket in buckets(shared, lambda key: layouts[key].numel):
            parts = {key: self._part(key, tensors[key].dtype) for key in bucket}
            wholes = {key: Layout.whole(layouts[key].shape, group) for key in bucket}
            for key, full in redistribute(parts, wholes, group):
                tensors[key].data.copy_(full)

    def _part(self, key: str, dtype: torch.dtype) -> Part:
        layout = self.share.layouts[key]
        values = self.store.read(key) if _has_some(layout) else torch.empty(0, dtype=dtype)
        return Part(layout, values.reshape(layout.local_shape))


class MemoryStore:
    """Host memory, which is reused from one snapshot to the next, and is pinned for values on CUDA."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}
        self._keys: list[str] = []
        self._targets: list[Tensor] = []
        self._buffers: set[int] = set()
        self._offload = Offload()

    def write(self, keys: list[str], tensors: list[Tensor]) -> None:
        """The same list of keys must come with tensors of the same kinds."""
        self._offload.wait()
        if keys is not self._keys:
            old, self._copies, self._keys = self._copies, {}, keys
            for key, tensor in zip(keys, tensors, strict=True):
                copy = old.pop(key, None)
                if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                    copy = torch.empty_like(tensor.data, device="cpu", pin_memory=tensor.is_cuda)
                self._copies[key] = copy
            self._targets = list(self._copies.values())
            self._buffers = {position for position, key in enumerate(keys) if key.startswith("buffer/")}
        self._offload.start(self._targets, tensors, never_cloned=self._buffers)

    def read(self, key: str) -> Tensor:
        self._offload.wait()
        return self._copies[key]

    def close(self) -> None:
        self._offload.wait()
        self._copies, self._keys, self._targets = {}, [], []
        self._offload.close()


class FileStore:
    """One file with no name, so that jobs cannot clash, and a killed one leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BufferedRandom | None = None
        self._index: dict[str, tuple[int, torch.Size, torch.dtype]] = {}

    def write(self, keys: list[str], tensors: list[Tensor]) -> None:
        self.close()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = file = tempfile.TemporaryFile(dir=self._folder, prefix="ballast-snapshot-")  # noqa: SIM115
            for key, tensor in zip(keys, tensors, strict=True):
                self._index[key] = file.tell(), tensor.shape, tensor.dtype
                file.write(bytes_of(tensor.data.cpu().contiguous()))
            file.flush()
        except OSError as error:
            self.close()
            raise StorageError(
                f"Cannot write a snapshot to {self._folder}: {error.strerror}. The model and the earlier snapshot "
                "are unharmed. Make room there, or give SpikeRollback another `folder`."
            ) from None

    def read(self, key: str) -> Tensor:
        assert self._file is not None
        offset, shape, dtype = self._index[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        if self._file.readinto(bytes_of(tensor)) != tensor.nbytes:
            raise StorageError(f"A snapshot in {self._folder} is cut short. Resume from a checkpoint.")
        return tensor

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # closing flushes, and the disk may be full
                self._file.close()
        self._file, self._index = None, {}


SnapshotStore = MemoryStore | FileStore
"""Where one rank keeps the values of one snapshot. `write` replaces them all, and `read` gives one on the host."""


def _has_some(layout: Layout | None) -> bool:
    """Whether this rank keeps any of a tensor. One that is not shared out is all this rank's."""
    return layout is None or (layout.counted and all(layout.local_shape))
