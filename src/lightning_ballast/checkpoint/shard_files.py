"""An average as one safetensors file a rank. No rank ever holds more than its own part and one whole tensor.

A file's metadata says which elements of each tensor it has, and which save it belongs to.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lightning_ballast.checkpoint.tensors import shapes_and_dtypes
from lightning_ballast.errors import CheckpointError, StorageError, UnfinishedCheckpointError
from lightning_ballast.files import replacing
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import Layout


def describe(average: Average, folder: str, save_id: str) -> dict[str, Any]:
    """All that a reader needs beside the files. `folder` is relative."""
    return {**shapes_and_dtypes(average), "files": {"folder": folder, "count": average.group.size, "save_id": save_id}}


def file_of(root: Path, described: Mapping[str, Any], rank: int) -> Path:
    return root / Path(described["files"]["folder"]).name / f"rank-{rank:05}.safetensors"


def write(average: Average, root: Path, described: Mapping[str, Any]) -> None:
    """This rank's file, whole or not at all. No communication."""
    own = {name: part for name, part in average.parts.items() if part.layout.counted and part.values.numel()}
    values = {name: part.values.cpu().contiguous() for name, part in own.items()}
    boxes = {name: _box(part.layout) for name, part in own.items()}
    metadata = {"save_id": described["files"]["save_id"], "boxes": json.dumps(boxes)}
    path = file_of(root, described, average.group.rank)
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, partial):
            safetensors.torch.save_file(values, partial, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"Cannot write the average to {path}: {cause}. Make room there, and save again.") from None


class ShardFiles:
    def __init__(self, root: Path, described: Mapping[str, Any]) -> None:
        self._root, self._described = root, described
        self._boxes: dict[int, dict[str, Any]] = {}

    def check(self) -> None:
        """Refuses files that are missing, cut short or from another save."""
        self.names()

    def names(self) -> list[str]:
        return list(self._holders)

    def read(self, name: str, layout: Layout, rank: int) -> Tensor:
        """The part of a tensor that `layout` holds. If `rank` wrote just that, no other file is opened."""
        if not all(layout.local_shape):
            return torch.empty(layout.local_shape, dtype=self._dtype(name))
        if rank < self._described["files"]["count"] and self._boxes_of(rank).get(name) == _box(layout):
            return self._piece(rank, name).clone()
        return layout.cut(self.whole(name)).clone(memory_format=torch.contiguous_format)

    def whole(self, name: str) -> Tensor:
        shape = tuple(self._described["shapes"][name])
        whole, filled = torch.empty(shape, dtype=self._dtype(name)), 0
        for rank in self._holders.get(name, ()):
            box, piece = self._boxes_of(rank)[name], self._piece(rank, name)
            Layout(shape, tuple(map(tuple, box["ranges"])), box["flat"]).cut(whole).copy_(piece)
            filled += piece.numel()
        if filled != whole.numel():
            raise CheckpointError(f"The files in {self._root} hold only a part of {name}. Use another checkpoint.")
        return whole

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders: dict[str, list[int]] = {}
        for rank in range(self._described["files"]["count"]):
            for name in self._boxes_of(rank):
                holders.setdefault(name, []).append(rank)
        return holders

    def _boxes_of(self, rank: int) -> dict[str, Any]:
        if rank not in self._boxes:
            with self._opened(rank) as file:
                if file.metadata()["save_id"] != self._described["files"]["save_id"]:
                    raise ValueError("it is from another save")
                self._boxes[rank] = json.loads(file.metadata()["boxes"])
        return self._boxes[rank]

    def _piece(self, rank: int, name: str) -> Tensor:
        with self._opened(rank) as file:  # each time, so that the pages it maps are let go
            return file.get_tensor(name)

    def _dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self._described["dtypes"][name])

    @contextmanager
    def _opened(self, rank: int) -> Iterator[Any]:
        path = file_of(self._root, self._described, rank)
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield file
        except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            cause = str(error) if isinstance(error, ValueError) else "it is cut short"
            if not path.exists():
                cause = "it is missing"
            elif isinstance(error, OSError):
                raise CheckpointError(f"Cannot read {path}: {error}. Check its permissions and its disk.") from error
            raise UnfinishedCheckpointError(
                f"Cannot read {path}: {cause}, so that save did not finish or was not copied whole. "
                "Use an earlier one, such as `lb.latest_checkpoint` finds."
            ) from None


def _box(layout: Layout) -> dict[str, Any]:
    return {"ranges": [list(pair) for pair in layout.ranges], "flat": layout.flat}
