"""An average as one safetensors file a rank. No rank ever holds more than its own part and one whole tensor.

A file's metadata says which elements of each tensor it has, their checksums, and which save it belongs to.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lightning_ballast.checkpoint.tiling import tile
from lightning_ballast.errors import BallastError, CheckpointError, StorageError, UnfinishedCheckpointError
from lightning_ballast.files import bytes_of, writing
from lightning_ballast.locations import Location, RangeReader
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import Layout

_HEADER_START = 8
_LONGEST_HEADER = 100_000_000
"""It is safetensors' own limit."""


def shapes_and_dtypes(average: Average) -> dict[str, Any]:
    return {
        "shapes": {name: list(part.layout.shape) for name, part in average.parts.items()},
        "dtypes": {name: str(part.values.dtype).removeprefix("torch.") for name, part in average.parts.items()},
    }


def describe(average: Average, folder: str, save_id: str) -> dict[str, Any]:
    """All that a reader needs beside the files. `folder` is relative."""
    return {**shapes_and_dtypes(average), "files": {"folder": folder, "count": average.group.size, "save_id": save_id}}


def file_of(root: Location, described: Mapping[str, Any], rank: int) -> Location:
    return root / Path(described["files"]["folder"]).name / f"rank-{rank:05}.safetensors"


def write(average: Average, root: Location, described: Mapping[str, Any]) -> None:
    """Writes this rank's file, whole or not at all. It does not communicate."""
    own = {name: part for name, part in average.parts.items() if part.layout.counted and part.values.numel()}
    values = {name: part.values.cpu().contiguous() for name, part in own.items()}
    metadata = {
        "save_id": described["files"]["save_id"],
        "boxes": json.dumps({name: _box(part.layout) for name, part in own.items()}),
        "checksums": json.dumps({name: zlib.crc32(bytes_of(piece.detach())) for name, piece in values.items()}),
    }
    path = file_of(root, described, average.group.rank)
    try:
        with writing(path) as partial:
            safetensors.torch.save_file(values, partial, metadata)
    except BallastError:
        raise
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"Cannot write the average to {path}: {cause}. Make room there.") from None


class ShardFiles:
    """Reads the files of one average, each only when it is needed."""

    def __init__(self, root: Location, described: Mapping[str, Any]) -> None:
        self._root, self._described = root, described
        self._files: dict[int, _RankFile] = {}

    def check(self, *, every_value: bool = False, share: slice = slice(None)) -> None:
        """Refuses files that are missing, cut short, from another save, or damaged at their end or anywhere."""
        for rank in range(self._described["files"]["count"])[share]:
            self._file(rank).check(every_value=every_value)

    def check_pieces(self) -> None:
        """Refuses files that are whole one by one, and do not fit together."""
        for name in self._holders:
            self._pieces(name)

    def names(self) -> Collection[str]:
        return self._holders.keys()

    def read(self, name: str, layout: Layout, rank: int) -> Tensor:
        """The part of a tensor that `layout` holds. If `rank` wrote just that, no other file is opened."""
        if not all(layout.local_shape):
            return torch.empty(layout.local_shape, dtype=self._dtype(name))
        if rank < self._described["files"]["count"] and self._file(rank).boxes.get(name) == _box(layout):
            return self._piece(rank, name).view(layout.local_shape)
        return layout.cut(self._assembled(name, layout)).clone(memory_format=torch.contiguous_format)

    def whole(self, name: str) -> Tensor:
        shape = self._described["shapes"][name]
        if len(pieces := self._pieces(name)) == 1:
            return self._piece(min(pieces), name).view(shape)
        return self._assembled(name, Layout(tuple(shape)))

    def _assembled(self, name: str, wanted: Layout) -> Tensor:
        """A tensor of the whole shape. Only the pieces that reach into `wanted` are read."""
        shape, (start, stop) = tuple(self._described["shapes"][name]), _span(wanted)
        whole = torch.empty(shape, dtype=self._dtype(name))
        for rank, held in self._pieces(name).items():
            first, last = _span(held)
            if first < stop and start < last:
                held.cut(whole).copy_(self._piece(rank, name).view(held.local_shape))
        return whole

    def _pieces(self, name: str) -> dict[int, Layout]:
        """What each rank that has some of a tensor holds. It refuses pieces that overlap, or that leave a gap."""
        shape, pieces = tuple(self._described["shapes"][name]), {}
        for rank in self._holders.get(name, ()):
            box = self._file(rank).boxes[name]
            pieces[rank] = Layout(shape, tuple(map(tuple, box["ranges"])), box["flat"])
        if any(held.flat for held in pieces.values()):
            is_whole = tile([[_span(held)] for held in pieces.values()], [math.prod(shape)])
        else:
            everything = [(0, size) for size in shape]
            is_whole = tile([[*held.ranges, *everything[len(held.ranges) :]] for held in pieces.values()], shape)
        if not is_whole:
            raise UnfinishedCheckpointError(
                f"The files in {self._root} hold only a part of {name}. Use another checkpoint."
            )
        return pieces

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders: dict[str, list[int]] = {}
        for rank in range(self._described["files"]["count"]):
            for name in self._file(rank).boxes:
                holders.setdefault(name, []).append(rank)
        return holders

    def _file(self, rank: int) -> "_RankFile":
        if rank not in self._files:
            path = file_of(self._root, self._described, rank)
            self._files[rank] = _RankFile(path, self._described["files"]["save_id"])
        return self._files[rank]

    def _piece(self, rank: int, name: str) -> Tensor:
        return torch.frombuffer(self._file(rank).read(name), dtype=self._dtype(name))

    def _dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self._described["dtypes"][name])


class _RankFile:
    """One rank's file. safetensors' own reader takes no URL, and keeps all that it has read in memory."""

    def __init__(self, path: Location, save_id: str) -> None:
        self._path = path
        try:
            self._ranges = RangeReader(path)
            length = int.from_bytes(self._ranges.read(0, _HEADER_START), "little")
            if length > _LONGEST_HEADER:
                raise ValueError
            header = json.loads(self._ranges.read(_HEADER_START, length))
            metadata, start = header.pop("__metadata__"), _HEADER_START + length
            self.boxes: dict[str, Any] = json.loads(metadata["boxes"])
            self._checksums = json.loads(metadata.get("checksums", "{}"))  # Format 1 has none.
            agrees = _agrees_with_itself(header, metadata, self.boxes, self._checksums)
            self._places = {name: tuple(start + at for at in header[name]["data_offsets"]) for name in self.boxes}
            is_of_this_save = metadata["save_id"] == save_id
        except (OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise self._explained(error) from error
        if any(stop > self._ranges.size for _, stop in self._places.values()):
            raise self._refusal("it is cut short")
        if not is_of_this_save:
            raise self._refusal("it is from another save")
        if not agrees:
            raise self._refusal("its header is damaged")

    def read(self, name: str) -> bytearray:
        start, stop = self._places[name]
        try:
            data = self._ranges.read(start, stop - start)
        except (OSError, EOFError) as error:
            raise self._explained(error) from error
        if name in self._checksums and zlib.crc32(data) != self._checksums[name]:
            raise self._refusal(f"it is damaged, as the checksum of {name} shows")
        return data

    def check(self, *, every_value: bool) -> None:
        """Compares every tensor with its checksum, or only the end of the file.

        A crash leaves zeros at the end of a file, so the last tensor that holds anything else vouches for it.
        """
        for name in sorted(self._checksums, key=self._places.__getitem__, reverse=not every_value):
            data = self.read(name)
            if not every_value and data.count(0) < len(data):
                return

    def _explained(self, error: Exception) -> BallastError:
        if isinstance(error, BallastError):
            return error
        if isinstance(error, FileNotFoundError):
            return self._refusal("it is missing")
        if isinstance(error, OSError):
            return CheckpointError(f"Cannot read {self._path}: {error}. Check its permissions and its disk.")
        return self._refusal("it is cut short")

    def _refusal(self, cause: str) -> UnfinishedCheckpointError:
        return UnfinishedCheckpointError(
            f"Cannot read {self._path}: {cause}, so that save did not finish or was not copied whole. "
            "Use an earlier one, such as `lb.latest_checkpoint` finds."
        )


def _agrees_with_itself(
    tensors: dict[str, Any], metadata: dict[str, str], boxes: dict[str, Any], checksums: dict[str, int]
) -> bool:
    """Whether a header, which has no checksum, tells the same in each of the places in which it tells something."""
    checked = checksums.keys() if metadata.keys() != {"save_id", "boxes"} else boxes.keys()
    places = [[tuple(each["data_offsets"])] for each in tensors.values()]
    if not (
        tensors.keys() == boxes.keys() == checked and tile(places, [max((box[0][1] for box in places), default=0)])
    ):
        return False
    for name, box in boxes.items():
        lengths, shape = [stop - start for start, stop in box["ranges"]], tensors[name]["shape"]
        numbers = [*(end for pair in box["ranges"] for end in pair), *tensors[name]["data_offsets"]]
        fits = lengths == [math.prod(shape)] if box["flat"] else lengths == shape[: len(lengths)]
        if not (fits and all(isinstance(each, int) for each in numbers)):
            return False
    return True


def _box(layout: Layout) -> dict[str, Any]:
    return {"ranges": [list(pair) for pair in layout.ranges], "flat": layout.flat}


def _span(layout: Layout) -> tuple[int, int]:
    """The smallest range of the flattened tensor that has all of a layout's elements."""
    if layout.flat:
        return layout.ranges[0]
    start, stop, stride = 0, layout.numel, layout.numel
    for (first, end), size in zip(layout.ranges, layout.shape, strict=False):
        stride //= size
        start, stop = start + first * stride, stop - (size - end) * stride
    return start, stop
