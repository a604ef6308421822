"""Measures and changes this rank's gradients, without making the host wait for the accelerator."""

import math
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from lightning_ballast.shardwise import foreach
from lightning_ballast.shardwise.buckets import BUCKET_ELEMENTS
from lightning_ballast.strategy import Gradients, Group
from lightning_ballast.strategy.versions import importing

with importing("this release of torch"):
    from torch._utils import _flatten_dense_tensors

# The CPU kernel adds in fp32, one element after another, and is 0.25% off at 38 million elements.
_CPU_CHUNK = 2**16
_SMALL = 2**12
"""Below this many elements, a call costs the CPU more than a copy does."""


def squared_norm(gradients: Gradients, group: Group) -> Tensor:
    """This rank's share of the squared, unscaled global norm: the sum over ranks counts each replica once."""
    counts, total = set(gradients.replicas), _zero(group)
    for replicas in sorted(counts):
        pairs = zip(gradients.tensors, gradients.replicas, strict=True)
        alike = gradients.tensors if len(counts) == 1 else [tensor for tensor, own in pairs if own == replicas]
        for (device, dtype), tensors in foreach.by_kind(alike).items():
            wide = torch.promote_types(dtype, torch.float32)
            if device.type == "cpu":
                norms = torch.cat(_cpu_norms(tensors, wide))
            else:
                norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))
            total += norms.to(total).square().sum() / replicas
    return total / _scale(gradients, total) ** 2


def squared_norms(gradients: Gradients, places: Mapping[str, int], group: Group) -> Tensor:
    """As `squared_norm`, for each tensor by itself. `places` numbers the names, alike on all ranks, from 0."""
    totals = torch.zeros(len(places), dtype=group.statistics_dtype, device=group.device)
    kinds: dict[tuple[torch.device, torch.dtype, int], tuple[list[int], list[Tensor]]] = {}
    for name, tensor, replicas in zip(gradients.names, gradients.tensors, gradients.replicas, strict=True):
        if name in places:
            indices, tensors = kinds.setdefault((tensor.device, tensor.dtype, replicas), ([], []))
            indices.append(places[name])
            tensors.append(tensor)
    for (device, dtype, replicas), (indices, tensors) in kinds.items():
        wide = torch.promote_types(dtype, torch.float32)
        if device.type == "cpu":
            tensors = [torch.cat(_cpu_norms([each], wide)) if each.numel() > _CPU_CHUNK else each for each in tensors]
        squares = torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)).to(totals).square() / replicas
        totals.index_add_(0, torch.tensor(indices).to(group.device, non_blocking=True), squares)
    return totals / _scale(gradients, totals) ** 2


def _cpu_norms(tensors: list[Tensor], wide: torch.dtype) -> list[Tensor]:
    """The norms of pieces that cover the tensors."""
    small, flats = [], []
    for tensor in tensors:
        if tensor.numel() < _SMALL:
            small.append(tensor)
        else:
            flats.append(tensor.reshape(-1))
    step = BUCKET_ELEMENTS // _SMALL
    joined = (_flatten_dense_tensors(small[start : start + step]) for start in range(0, len(small), step))
    norms = []
    for flat in chain(flats, joined):
        # The kernel widens all that it is given at once, so 16-bit values go in pieces that fit the cache.
        for piece in (flat,) if flat.dtype == wide else (part.to(wide) for part in flat.split(4 * _CPU_CHUNK)):
            rest = piece.numel() % _CPU_CHUNK
            if rest:
                norms.append(torch.linalg.vector_norm(piece[-rest:], dim=0, keepdim=True))
            if rest < piece.numel():
                norms.append(torch.linalg.vector_norm((piece[:-rest] if rest else piece).view(-1, _CPU_CHUNK), dim=1))
    return norms


def largest_element(gradients: Gradients, group: Group) -> Tensor:
    """The largest unscaled magnitude on this rank."""
    largest = _zero(group)
    for tensors in foreach.by_kind(gradients.tensors).values():
        largest = largest.maximum(torch.stack(torch._foreach_norm(tensors, math.inf)).max().to(largest))
    return largest / _scale(gradients, largest)


def multiply_(gradients: Gradients, factor: Tensor) -> None:
    if factor.is_cpu and factor == 1:  # there a look at the factor is free, and saves a pass over the gradients
        return
    for tensors in foreach.by_kind(gradients.tensors).values():
        foreach.multiply_(tensors, factor)


def divide_(gradients: Gradients, count: int) -> None:
    for tensors in foreach.by_kind(gradients.tensors).values():
        torch._foreach_div_(tensors, count)


def clamp_(gradients: Gradients, bound: float, norm: Tensor) -> None:
    """`bound` is in unscaled units, and `norm` is the global one."""
    if gradients.scale is None:
        for (_, dtype), tensors in foreach.by_kind(gradients.tensors).items():
            within_dtype = bound if bound <= torch.finfo(dtype).max else math.inf
            torch._foreach_clamp_min_(tensors, -within_dtype)
            torch._foreach_clamp_max_(tensors, within_dtype)
        return
    # Clamping an overflow would hide it from the loss scaler. No foreach kernel takes a bound that is on the device.
    scaled = torch.full_like(norm, bound).where(norm.isfinite(), math.inf) * _scale(gradients, norm)
    for (device, dtype), tensors in foreach.by_kind(gradients.tensors).items():
        upper = scaled.to(device, dtype)
        lower = -upper
        for tensor in tensors:
            tensor.clamp_(lower, upper)


def _scale(gradients: Gradients, like: Tensor) -> Tensor | float:
    scale = 1.0 if gradients.scale is None else gradients.scale
    return scale.to(like).reshape(()) if isinstance(scale, Tensor) else scale


def _zero(group: Group) -> Tensor:
    return torch.zeros((), dtype=group.statistics_dtype, device=group.device)
