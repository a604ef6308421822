"""Chooses layouts for Ballast's copies, and moves tensors between layouts, in bounded buckets and never pickled.

Saving, loading, resuming on another world size and handing a placed average to all ranks are all this one move.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_ballast.strategy import Group, Layout, Shard

BUCKET_ELEMENTS = 2**23
"""The bound on an operation's temporary memory, which is 32 MiB in fp32."""
PLACEMENTS = ("sharded", "rank0")
LIKE_THE_WEIGHTS = "everywhere"
"""For a copy that each rank needs at each step."""

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Part:
    """This rank's part of a tensor that Ballast owns."""

    layout: Layout
    values: Tensor


def place(shards: Iterable[Shard], placement: str, group: Group) -> dict[str, Layout]:
    """Chooses which ranks keep the copy of each shard. What the engine shards stays as the engine has it."""
    layouts, to_share_out = {}, []
    for shard in shards:
        if not shard.layout.replicated or group.size == 1 or placement == LIKE_THE_WEIGHTS:
            layouts[shard.name] = shard.layout
        # Buffers such as BatchNorm's differ between ranks, and rank 0's are the ones that a checkpoint stores.
        elif placement == "rank0" or shard.parameter is None or not shard.layout.numel:
            layouts[shard.name] = Layout.on_rank(shard.layout.shape, 0, group)
        else:
            to_share_out.append(shard)
    return layouts | share_out(to_share_out, group)


def share_out(shards: list[Shard], group: Group) -> dict[str, Layout]:
    """Lays the tensors end to end and cuts that into equal shares.

    Cuts fall between rows, since a range of rows is a view whatever the memory format.
    """
    total = sum(shard.layout.numel for shard in shards)
    layouts, offset = {}, 0
    for shard in shards:
        shape, numel = shard.layout.shape, shard.layout.numel
        dim = next((dim for dim, size in enumerate(shape) if size > 1), None)
        rows = 1 if dim is None else shape[dim]
        row_size = numel // rows
        # A row belongs to the rank in whose share it starts.
        first_owner, last_owner = (start * group.size // total for start in (offset, offset + numel - row_size))
        if dim is None or first_owner == last_owner:
            layouts[shard.name] = Layout.on_rank(shape, first_owner, group)
        else:
            start, stop = (
                min(max(_divide_up(_divide_up(rank * total, group.size) - offset, row_size), 0), rows)
                for rank in (group.rank, group.rank + 1)
            )
            layouts[shard.name] = Layout(shape, ((0, 1),) * dim + ((start, stop),))
        offset += numel
    return layouts


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def redistribute(
    parts: Mapping[str, Part], targets: Mapping[str, Layout], group: Group
) -> Iterator[tuple[str, Tensor]]:
    """Yields what this rank holds of each target. Call it on all ranks, unless every part is replicated.

    A part that is already laid out as wanted yields its own `values`. Other results are views to copy at once.
    """
    spread = [name for name in targets if not parts[name].layout.replicated]
    differs = group.any([parts[name].layout != targets[name] for name in spread])
    remote = {name: parts[name] for name, on_some_rank in zip(spread, differs, strict=True) if on_some_rank}
    for name, target in targets.items():
        if name not in remote:
            part = parts[name]
            yield name, part.values if part.layout == target else target.cut(part.values)
    for name, full in _assemble(remote, group):
        yield name, targets[name].cut(full)


def _assemble(parts: Mapping[str, Part], group: Group) -> Iterator[tuple[str, Tensor]]:
    routes: dict[tuple[int | None, torch.dtype], list[str]] = {}
    for name, part in parts.items():
        routes.setdefault((part.layout.source, part.values.dtype), []).append(name)
    planned = [
        (source, dtype, {name: parts[name].layout.numel for name in bucket})
        for (source, dtype), route in routes.items()
        for bucket in buckets(route, lambda name: parts[name].layout.numel)
    ]
    # All buckets share one buffer, since the caller still holds a view of the last one when the next is filled.
    largest = max((sum(sizes.values()) * dtype.itemsize for _, dtype, sizes in planned), default=0)
    buffer = torch.empty(largest, dtype=torch.uint8, device=group.device)
    for source, dtype, sizes in planned:
        raw = buffer[: sum(sizes.values()) * dtype.itemsize].zero_()
        pieces = raw.view(dtype).split(list(sizes.values()))
        fulls = {name: piece.view(parts[name].layout.shape) for name, piece in zip(sizes, pieces, strict=True)}
        for name, full in fulls.items():
            if parts[name].layout.counted:
                parts[name].layout.cut(full).copy_(parts[name].values)
        if source is None:
            # One rank fills each byte, so a sum of bytes gathers any layout, bit for bit.
            group.sum_(raw)
        else:
            group.broadcast_(raw, source)
        yield from fulls.items()


def buckets(items: Iterable[_Item], numel: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Consecutive items that fit in a bucket together. A larger item is a bucket by itself."""
    bucket: list[_Item] = []
    filled = 0
    for item in items:
        size = numel(item)
        if bucket and filled + size > BUCKET_ELEMENTS:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size
    if bucket:
        yield bucket


def slices(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of two tensors of one shape, each of about a bucket at most."""
    if first.numel() <= BUCKET_ELEMENTS:
        yield first, second
        return
    dim = max(range(first.ndim), key=first.size)
    length = max(1, BUCKET_ELEMENTS * first.size(dim) // first.numel())
    yield from zip(first.split(length, dim), second.split(length, dim), strict=True)
