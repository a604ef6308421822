"""Moves many averages towards their live values, in as few calls as their kinds allow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.shardwise.buckets import buckets, slices
from lightning_ballast.strategy import Cache, CacheKey

_Lists = tuple[list[Tensor], list[Tensor]]
"""Averages of one device and dtype, and the live values that they follow."""

_Pairs = dict[str, tuple[Tensor, Callable[[], Tensor]]]
"""By name, each part of an average, with the function that reads the live values that it follows."""


@dataclass
class _Sorted:
    direct: list[_Lists] = field(default_factory=list)
    """The kernel takes these as they are."""
    flat: list[_Lists] = field(default_factory=list)
    """Buckets of flat views, whose live values are joined and converted first."""
    scattered: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """These live values have no flat view, so each update copies them."""


class Blender:
    """For weights, or for buffers. Those may be assigned anew in each step, which must not slow the weights down."""

    def __init__(self, *, for_buffers: bool) -> None:
        self._for_buffers = for_buffers
        self._pairs: _Pairs = {}
        self._sorted = Cache(partial(_sort, self._pairs, may_go_direct=not for_buffers))

    def add(self, name: str, average: Tensor, read: Callable[[], Tensor], cache_key: CacheKey) -> None:
        self._pairs[name] = average, read
        self._sorted.add_key(cache_key)

    def update(self, weight: float) -> None:
        """Call it with autograd off."""
        pairs = self._sorted.get()
        for averages, lives in pairs.direct:
            torch._foreach_lerp_(averages, lives, weight)
        for averages, lives in (pairs.flat + _in_buckets(pairs.scattered)) if pairs.scattered else pairs.flat:
            joined = torch.cat(lives).to(averages[0].device).to(averages[0].dtype)
            if self._for_buffers:
                _lerp_keeping_infinities(averages, joined, weight)
            else:
                torch._foreach_lerp_(averages, _split_like(joined, averages), weight)


def _sort(pairs: _Pairs, *, may_go_direct: bool) -> _Sorted:
    direct: dict[tuple[torch.device, torch.dtype], _Lists] = {}
    viewable: list[tuple[Tensor, Tensor]] = []
    scattered: list[tuple[Tensor, Tensor]] = []
    for name, (average, read) in pairs.items():
        live = read()
        if live.shape != average.shape:
            raise UnsupportedError(
                f"{name} has changed its shape from {tuple(average.shape)} to {tuple(live.shape)}, so its average no "
                "longer fits. Resize it before training starts, or name it in EMA's `exclude`."
            )
        if may_go_direct and _go_direct(average, live):
            averages, lives = direct.setdefault((average.device, average.dtype), ([], []))
            averages.append(average)
            lives.append(live)
            continue
        # Both follow the order of the average's memory, so that a format such as channels_last needs no copy.
        order = range(average.ndim) if average.is_contiguous() else average.dim_order()
        average, live = average.permute(tuple(order)), live.detach().permute(tuple(order))
        (viewable if live.is_contiguous() else scattered).append((average, live))
    return _Sorted(list(direct.values()), _in_buckets(viewable), scattered)


def _go_direct(average: Tensor, live: Tensor) -> bool:
    return (average.device, average.dtype, average.stride()) == (live.device, live.dtype, live.stride())


def _in_buckets(pairs: list[tuple[Tensor, Tensor]]) -> list[_Lists]:
    kinds: dict[tuple[torch.device, torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
    for average, live in pairs:
        pieces = slices(average.view(-1), live.reshape(-1))
        kinds.setdefault((average.device, average.dtype, live.device), []).extend(pieces)
    return [
        ([average for average, _ in bucket], [live for _, live in bucket])
        for alike in kinds.values()
        for bucket in buckets(alike, lambda piece: piece[0].numel())
    ]


def _lerp_keeping_infinities(averages: list[Tensor], lives: Tensor, weight: float) -> None:
    """Masks and running minima hold infinities, which `lerp` turns into NaN for good. Those take the live value."""
    new = torch.cat(averages).lerp_(lives, weight)
    torch._foreach_copy_(averages, _split_like(torch.where(new.isfinite(), new, lives), averages))


def _split_like(flat: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return flat.split_with_sizes([tensor.numel() for tensor in tensors])
