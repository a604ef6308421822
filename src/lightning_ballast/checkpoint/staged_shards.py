"""A rank's part of a folder in the format of `torch.distributed.checkpoint` (DCP), staged now and written later.

DCP's own save agrees on its plan in collectives. Here each rank writes the pieces that it holds, with a list of them,
and rank 0 makes DCP's index from those lists.
"""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, filesystem, metadata
from torch.distributed.checkpoint.storage import WriteResult

from lightning_ballast.checkpoint.readers.archives import check_archive
from lightning_ballast.checkpoint.staged_archive import StagedArchive
from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError, StorageError, UnsupportedError
from lightning_ballast.locations import Location
from lightning_ballast.shardwise.staging import Staging
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter, Layout
from lightning_ballast.strategy.engine_saves import FlatShard
from lightning_ballast.strategy.shard import local_values

_Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Its offsets and its sizes."""


class StagedShards:
    """Copies of what this rank has to write of a nested state."""

    def __init__(self, state: Mapping[str, Any], adapter: Adapter, staging: Staging) -> None:
        self._group = adapter.group
        planner: Any = DefaultSavePlanner(flatten_sharded_tensors=False)
        planner.set_up_planner(dict(state))
        self._paths, layouts = planner.mappings, dict[Any, Layout]()
        self._parts = {
            key: part
            for key, value in planner.state_dict.items()
            if isinstance(value, Tensor) and (part := _part(value, adapter, layouts)).layout.counted
        }
        dense = {key: part for key, part in self._parts.items() if _is_dense(part.values)}
        self._parts |= staging.parts(dense)
        # All else is pickled whole. Only some ranks may have such an entry, so each writes its own.
        self._archives = {
            key: StagedArchive(self._parts[key].values if key in self._parts else value, staging)
            for key, value in planner.state_dict.items()
            if key not in dense and (key in self._parts or not isinstance(value, Tensor))
        }

    def write(self, folder: Path) -> None:
        """Writes this rank's pieces and their list, and compares each piece with its checksums."""
        listed: list[dict[str, Any]] = []
        with (folder / _pieces_of(self._group.rank)).open("wb+") as file:
            for key, entry, piece in self._pieces():
                start = file.tell()
                piece.write(file) if isinstance(piece, StagedArchive) else torch.save(piece, file)
                listed.append(entry | {"key": key, "path": self._paths[key], "at": (start, file.tell() - start)})
                file.seek(start)
                check_archive(io.BytesIO(file.read()))
            os.fsync(file.fileno())
        (folder / _list_of(self._group.rank)).write_text(json.dumps(listed))

    def write_index(self, draft: Location, folder: Path) -> None:
        """Writes DCP's index into `folder`, once all ranks' lists are in `draft`. It removes those."""
        index, results = metadata.Metadata({}, planner_data={}), {}
        for rank in range(self._group.size):
            for entry in json.loads((draft / _list_of(rank)).read_bytes()):
                key = entry["key"]
                if (place := metadata.MetadataIndex(key, entry.get("offsets"))) not in results:
                    stored = filesystem._StorageInfo(_pieces_of(rank), *entry["at"])
                    results[place] = WriteResult(place, stored.length, stored)
                    index.planner_data[key] = tuple(entry["path"])
                    _add(index.state_dict_metadata, entry)
            with suppress(StorageError):  # A store's credentials may allow no more than to add files.
                (draft / _list_of(rank)).unlink()
        for key, tensor in index.state_dict_metadata.items():
            chunks = getattr(tensor, "chunks", None)
            if chunks and sum(chunk.sizes.numel() for chunk in chunks) != tensor.size.numel():  # type: ignore[union-attr]
                raise CheckpointError(f"The ranks' pieces do not add up to {key}. Save the same entries on all ranks.")
        FileSystemWriter(folder).finish(index, [list(results.values())])

    def _pieces(self) -> Iterator[tuple[str, dict[str, Any], Tensor | StagedArchive]]:
        for key, archive in self._archives.items():
            if key not in self._parts:
                yield key, {}, archive
        for key, part in self._parts.items():
            tensor = {"shape": part.layout.shape, "dtype": str(part.values.dtype).removeprefix("torch.")}
            start, boxes = 0, _boxes(part.layout)
            for offsets, sizes in boxes:
                piece = self._archives.get(key) or _piece(part.values, start, sizes)
                yield key, tensor | {"offsets": offsets, "sizes": sizes}, piece
                start += math.prod(sizes)


def _part(value: Tensor, adapter: Adapter, layouts: dict[Any, Layout]) -> Part:
    """`layouts` remembers those of DTensors, which take long to work out."""
    if isinstance(value, FlatShard):
        return Part(value.place, value.local)
    if is_a(value, "ShardedTensor"):
        raise UnsupportedError("A save in the background cannot hold a ShardedTensor. Save with `ModelCheckpoint`.")
    if (local := local_values(value)) is not value:
        if (spec := value._spec) not in layouts:  # type: ignore[attr-defined]
            layouts[spec] = adapter.layout_of(value)
        return Part(layouts[spec], local)
    # Under FSDP1, rank 0 has no step count of a parameter of which it holds nothing.
    return Part(Layout.whole(value.shape, adapter.group) if value.ndim else Layout(()), value)


def _is_dense(values: Tensor) -> bool:
    return type(values) in (Tensor, torch.nn.Parameter) and values.layout == torch.strided and not values.is_quantized


def _boxes(layout: Layout) -> list[_Box]:
    """A rank's elements as boxes, in the order in which it holds them. An empty tensor still needs one."""
    if not all(layout.local_shape):
        return [] if layout.numel else [((0,) * len(layout.shape), layout.shape)]
    if layout.flat:
        return list(flat_range_as_boxes(layout.shape, *layout.ranges[0]))
    offsets = tuple(start for start, _ in layout.ranges)
    return [(offsets + (0,) * (len(layout.shape) - len(offsets)), layout.local_shape)]


def flat_range_as_boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[_Box]:
    """Cuts a range of a flattened tensor into the rest of its first row, whole rows, and the start of its last."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        at, inside = divmod(start, row)
        if not inside and (rows := (stop - start) // row):
            yield (at, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(stop - at * row, row)
            yield from (((at, *offsets), (1, *sizes)) for offsets, sizes in flat_range_as_boxes(shape[1:], inside, end))
            start = at * row + end


def _piece(values: Tensor, start: int, sizes: tuple[int, ...]) -> Tensor:
    """A box with a storage of its own, since `torch.save` writes all of a storage."""
    piece = values.view(-1)[start : start + math.prod(sizes)].view(sizes)
    return piece if piece.numel() == values.numel() else piece.clone()


def _add(entries: dict[str, Any], piece: dict[str, Any]) -> None:
    if "shape" not in piece:
        entries[piece["key"]] = metadata.BytesStorageMetadata()
        return
    properties = metadata.TensorProperties(getattr(torch, piece["dtype"]))
    tensor = entries.setdefault(
        piece["key"], metadata.TensorStorageMetadata(properties, torch.Size(piece["shape"]), [])
    )
    tensor.chunks.append(metadata.ChunkStorageMetadata(torch.Size(piece["offsets"]), torch.Size(piece["sizes"])))


def _pieces_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _list_of(rank: int) -> str:
    return f"__{rank}_pieces.json"
