"""Moves tensors from one layout to another, in bounded buckets and never pickled.

Saving, loading, resuming on another world size and handing a placed average to all ranks are all this one move.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ballast.shardwise.buckets import buckets
from lightning_ballast.strategy import Group, Layout


@dataclass(frozen=True)
class Part:
    """This rank's part of a tensor that Ballast owns."""

    layout: Layout
    values: Tensor


def deliver(parts: Mapping[str, Part], targets: Mapping[str, Layout], group: Group) -> Iterator[tuple[str, Tensor]]:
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
