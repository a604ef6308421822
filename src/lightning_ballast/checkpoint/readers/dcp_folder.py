"""A folder that `torch.distributed.checkpoint` (DCP) wrote, as Lightning's FSDP and ModelParallel strategies do."""

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, filesystem, metadata

from lightning_ballast.checkpoint.index_checksum import checked_index
from lightning_ballast.checkpoint.readers.archives import ZIP_START, DamageError, check_archive
from lightning_ballast.checkpoint.readers.pickles import InertUnpickler, check_sizes, load_file, readable
from lightning_ballast.checkpoint.tiling import tile
from lightning_ballast.locations import Location, RangeReader
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.optimizer_state import LazyTensor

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
_END_RECORD = 22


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


def _agrees_with_itself(index: metadata.Metadata) -> bool:
    """Whether the index, which has no checksum, tells the same in each of the places in which it tells something."""
    expected: set[tuple[str, tuple[int, ...]]] = set()
    for key, entry in index.state_dict_metadata.items():
        if ".".join(map(str, index.planner_data[key])) != key:
            return False
        if isinstance(entry, metadata.BytesStorageMetadata):
            expected.add((key, ()))
            continue
        boxes = [[(at, at + size) for at, size in zip(each.offsets, each.sizes, strict=True)] for each in entry.chunks]
        if not tile(boxes, entry.size):
            return False
        expected |= {(key, tuple(chunk.offsets)) for chunk in entry.chunks}
    spans = sorted((each.relative_path, each.offset, each.offset + each.length) for each in index.storage_data.values())
    overlap = any(file == next_file and stop > start for (file, _, stop), (next_file, start, _) in pairwise(spans))
    return not overlap and expected == {(each.fqn, tuple(each.offset or ())) for each in index.storage_data}


class DcpFolder:
    """Reads such a folder. torch's own reader unpickles the index, and any entry that is no tensor, unrestricted."""

    def __init__(self, path: Location) -> None:
        self._path = path
        self._files: dict[str, RangeReader] = {}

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
                LazyTensor(tuple(entry.size), read) if isinstance(entry, metadata.TensorStorageMetadata) else read
            )
        return tree

    def check_files(self) -> None:
        with readable(self._path):
            ends: dict[str, int] = {}
            for place in self._index.storage_data.values():
                name = Path(place.relative_path).name
                ends[name] = max(ends.get(name, 0), place.offset + place.length)
            for name, end in ends.items():
                # Each piece ends in the last record of an archive, and a crash leaves zeros there.
                if not any(self._file(name).read(max(end - _END_RECORD, 0), min(end, _END_RECORD))):
                    raise EOFError(f"{name} is cut short")

    def check_values(self, files: Collection[str]) -> None:
        """Compares all pieces in these files with their checksums."""
        names = set(files)
        for place in self._index.storage_data.values():
            if Path(place.relative_path).name in names:
                self._checked_bytes(place)

    @contextmanager
    def filling(self, copy: Path, group: Group) -> Iterator[None]:
        """Inside the block, torch can load from `copy`, whose files get just the pieces that this rank asks for.

        Lightning makes its readers itself and gives them a `Path`, so it is their class that is patched.
        """
        failures: list[Exception] = []

        def fill_and_read(read: Callable[..., Any], reader: Any, plan: Any, *rest: Any) -> Any:
            if Path(reader.path) == copy:
                try:
                    with group.failing_together():
                        self._fill(copy, [reader.storage_data[item.storage_index] for item in plan.items])
                except Exception as error:
                    failures.append(error)
                    raise
            return read(reader, plan, *rest)

        try:
            with intercepted(filesystem.FileSystemReader, "read_data", fill_and_read):
                yield
        except (CheckpointException, TypeError):
            # From Python 3.13 on, an older torch cannot pickle a rank's error (pytorch/pytorch#174669).
            if failures:
                raise failures[0] from None
            raise

    def read(self, key: str) -> Any:
        with readable(self._path):
            entry, pieces = self._index.state_dict_metadata[key], self._pieces[key]
            if not isinstance(entry, metadata.TensorStorageMetadata):
                return self._load(pieces[0][1])
            whole, chunks = None, {(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks}
            for offsets, place in pieces:
                piece = self._load(place)
                if not isinstance(piece, torch.Tensor) or (tuple(offsets), tuple(piece.shape)) not in chunks:
                    raise DamageError(f"it is damaged, since a piece of {key} differs from what its index says")
                whole = torch.empty(entry.size, dtype=piece.dtype) if whole is None else whole
                whole[tuple(slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))] = piece
            return whole

    @cached_property
    def _index(self) -> metadata.Metadata:
        with readable(self._path / ".metadata"):
            check_sizes(pickled := checked_index((self._path / ".metadata").read_bytes()))
            with suppress(Exception):  # Damage can turn any part into any other kind of object.
                if _agrees_with_itself(index := _IndexUnpickler(io.BytesIO(pickled)).load()):
                    return index
            raise DamageError("it is damaged")

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[Any, Any]]]:
        pieces: dict[str, list[tuple[Any, Any]]] = {}
        for index, place in self._index.storage_data.items():
            pieces.setdefault(index.fqn, []).append((index.offset, place))
        return pieces

    def _fill(self, copy: Path, places: list[Any]) -> None:
        distinct = {(place.relative_path, place.offset): place for place in places}
        for _, place in sorted(distinct.items()):
            (target := copy / Path(place.relative_path).name).touch()
            with target.open("rb+") as file:
                file.seek(place.offset)
                file.write(self._checked_bytes(place))

    def _load(self, place: Any) -> Any:
        return load_file(io.BytesIO(self._piece(place)), shown_as=self._path / Path(place.relative_path).name)

    def _checked_bytes(self, place: Any) -> bytearray:
        with readable(self._path / Path(place.relative_path).name):
            check_archive(io.BytesIO(data := self._piece(place)))
        return data

    def _piece(self, place: Any) -> bytearray:
        name = Path(place.relative_path).name
        data = self._file(name).read(place.offset, place.length)
        if not data.startswith(ZIP_START):
            raise DamageError(f"it is damaged, since {name} has no piece where its index says")
        return data

    def _file(self, name: str) -> RangeReader:
        if name not in self._files:
            try:
                self._files[name] = RangeReader(self._path / name)
            except FileNotFoundError:
                raise EOFError(f"{name} is missing") from None
        return self._files[name]
