"""Moves many averages towards their live values, in as few calls as their kinds allow."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_ballast.shardwise.buckets import buckets, slices

_Pair = tuple[Tensor, Callable[[], Tensor]]
"""A part of an average, and the function that reads the live values that it follows."""


class Blender:
    def __init__(self) -> None:
        self._direct: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Callable[[], Tensor]]]] = {}
        self._converting: list[_Pair] = []
        self._buffers: list[_Pair] = []

    def add(self, average: Tensor, read: Callable[[], Tensor], *, is_buffer: bool) -> None:
        kind, live = (average.device, average.dtype), read()
        if is_buffer:
            self._buffers.append(_flattened(average, read))
        elif kind == (live.device, live.dtype) and average.stride() == live.stride():
            averages, reads = self._direct.setdefault(kind, ([], []))
            averages.append(average)
            reads.append(read)
        else:
            self._converting.append(_flattened(average, read))

    def update(self, weight: float) -> None:
        for averages, reads in self._direct.values():
            torch._foreach_lerp_(averages, [read() for read in reads], weight)
        for averages, lives in _converted(self._converting):
            torch._foreach_lerp_(averages, _split_like(lives, averages), weight)
        for averages, lives in _converted(self._buffers):
            _lerp_keeping_infinities(averages, lives, weight)


def _flattened(average: Tensor, read: Callable[[], Tensor]) -> _Pair:
    """Both follow the order of the average's memory, so that a format such as channels_last needs no copy."""
    if average.is_contiguous():
        return average.view(-1), lambda: read().reshape(-1)
    order = average.dim_order()
    return average.permute(order).view(-1), lambda: read().permute(order).reshape(-1)


def _converted(pairs: Iterable[_Pair]) -> Iterable[tuple[list[Tensor], Tensor]]:
    """Buckets of flat averages, each with its live values end to end, on the same device and in the same dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for average, read in pairs:
        kinds.setdefault((average.device, average.dtype), []).extend(slices(average, read()))
    for (device, dtype), pieces in kinds.items():
        for bucket in buckets(pieces, lambda piece: piece[0].numel()):
            yield [average for average, _ in bucket], torch.cat([live for _, live in bucket]).to(device).to(dtype)


def _lerp_keeping_infinities(averages: list[Tensor], lives: Tensor, weight: float) -> None:
    """Masks and running minima hold infinities, which `lerp` turns into NaN for good. Those take the live value."""
    new = torch.cat(averages).lerp_(lives, weight)
    torch._foreach_copy_(averages, _split_like(torch.where(new.isfinite(), new, lives), averages))


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return list(flat.split([tensor.numel() for tensor in tensors]))
