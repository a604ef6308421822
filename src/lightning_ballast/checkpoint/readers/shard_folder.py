"""A folder that `torch.distributed.checkpoint` wrote."""

import io
import math
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from lightning_ballast.checkpoint.readers.pickles import InertUnpickler, load_file, readable
from lightning_ballast.strategy.loading import Unread

_RECORDS = {
    f"{record.__module__}.{record.__name__}": record
    for record in (
        metadata.Metadata,
        metadata.MetadataIndex,
        metadata.TensorStorageMetadata,
        metadata.BytesStorageMetadata,
        metadata.ChunkStorageMetadata,
        filesystem._StorageInfo,
    )
}


class _IndexUnpickler(InertUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        record = _RECORDS.get(f"{module}.{name}")
        return type(name, (record,), {}) if record else super().find_class(module, name)


def read_entries(branch: Any) -> Any:
    """Reads all but the tensors, and makes lists again of what were lists."""
    if not isinstance(branch, dict):
        return branch() if callable(branch) else branch
    entries = {key: read_entries(item) for key, item in branch.items()}
    return (
        [entries[index] for index in range(len(entries))] if set(entries) == set(range(len(entries) or 1)) else entries
    )


class ShardFolder:
    """torch's own reader unpickles the index, and any entry that is no tensor, with no restriction."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def tree(self) -> dict[str, Any]:
        """The nested dicts that were saved, with a list as a dict by index. Pass a branch to `read_entries`."""
        tree: dict[str, Any] = {}
        for key, entry in self._index.state_dict_metadata.items():
            *parents, last = self._index.planner_data[key]
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            read = partial(self.read, key)
            branch[last] = (
                Unread(tuple(entry.size), read) if isinstance(entry, metadata.TensorStorageMetadata) else read
            )
        return tree

    def check_files(self) -> None:
        with readable(self._path):
            ends: dict[str, int] = {}
            for place in self._index.storage_data.values():
                name = Path(place.relative_path).name
                ends[name] = max(ends.get(name, 0), place.offset + place.length)
            for name, end in ends.items():
                if not (file := self._path / name).is_file() or file.stat().st_size < end:
                    raise EOFError(f"{name} is missing or cut short")

    def read(self, key: str) -> Any:
        with readable(self._path):
            entry, pieces = self._index.state_dict_metadata[key], self._pieces[key]
            if not isinstance(entry, metadata.TensorStorageMetadata):
                return self._load(pieces[0][1])
            whole, filled = None, 0
            for offsets, place in pieces:
                piece = self._load(place)
                whole = torch.empty(entry.size, dtype=piece.dtype) if whole is None else whole
                whole[tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))] = piece
                filled += piece.numel()
            if filled != math.prod(entry.size):
                raise ValueError(f"some shards of {key} are missing")
            return whole

    @cached_property
    def _index(self) -> metadata.Metadata:
        with readable(self._path), (self._path / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[Any, Any]]]:
        pieces: dict[str, list[tuple[Any, Any]]] = {}
        for index, place in self._index.storage_data.items():
            pieces.setdefault(index.fqn, []).append((index.offset, place))
        return pieces

    def _load(self, place: Any) -> Any:
        path = self._path / Path(place.relative_path).name
        with path.open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
        if len(data) < place.length:
            raise EOFError(f"{path.name} is cut short")
        return load_file(io.BytesIO(data))
