"""Moves many averages towards their live values, in as few calls as their kinds allow."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_ballast.shardwise.buckets import buckets, slices

_Pair = tuple[Tensor, Callable[[], Tensor]]
"""A part of an average, and the function that reads the live values that it follows."""


class Lerps:
    def __init__(self) -> None:
        self._direct: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Callable[[], Tensor]]]] = {}
        self._converting: list[_Pair] = []
        self._buffers: list[_Pair] = []

    def add(self, average: Tensor, read: Callable[[], Tensor], *, is_buffer: bool) -> None:
        kind, live = (average.device, average.dtype), read()
        if is_buffer:
            self._buffers.append((average, read))
        elif kind == (live.device, live.dtype):
            averages, reads = self._direct.setdefault(kind, ([], []))
            averages.append(average)
            reads.append(read)
        else:
            self._converting.append((average, read))

    def update(self, weight: float) -> None:
        for averages, reads in self._direct.values():
            torch._foreach_lerp_(averages, [read() for read in reads], weight)
        for averages, lives in _converted(self._converting):
            torch._foreach_lerp_(averages, lives, weight)
        for averages, lives in _converted(self._buffers):
            _lerp_keeping_infinities(averages, lives, weight)


def _converted(pairs: Iterable[_Pair]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Buckets of averages, each with its live values on the same device and in the same dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for average, read in pairs:
        kinds.setdefault((average.device, average.dtype), []).extend(slices(average, read()))
    for (device, dtype), pieces in kinds.items():
        for bucket in buckets(pieces, lambda piece: piece[0].numel()):
            averages = [average for average, _ in bucket]
            flat = torch.cat([live.reshape(-1) for _, live in bucket]).to(device).to(dtype)
            yield averages, _split_like(flat, averages)


def _lerp_keeping_infinities(averages: list[Tensor], lives: list[Tensor], weight: float) -> None:
    """Masks and running minima hold infinities, which `lerp` turns into NaN for good. Those take the live value."""
    old, live = (torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in (averages, lives))
    new = old.lerp_(live, weight)
    torch._foreach_copy_(averages, _split_like(torch.where(new.isfinite(), new, live), averages))


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
