"""Measures and changes this rank's gradients, without making the host wait for the accelerator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.shardwise.transfer import BUCKET_ELEMENTS
from lightning_ballast.strategy import Gradients, Group
from lightning_ballast.strategy.versions import importing

with importing("this release of torch"):
    from torch._utils import _flatten_dense_tensors

_CPU = torch.device("cpu")
# The CPU kernel adds in fp32, one element after another, and is 0.25% off at 38 million elements.
# See pytorch/pytorch#169237.
_CPU_CHUNK = 2**16
_SMALL = 2**12
"""Below this many elements, a call costs the CPU more than a copy does."""


def squared_norm(gradients: Gradients, group: Group) -> Tensor:
    """This rank's share of the squared, unscaled global norm: the sum over ranks counts each replica once."""
    counts, shares = set(gradients.replicas), []
    for replicas in sorted(counts):
        alike = gradients if counts == {replicas} else gradients.where(each == replicas for each in gradients.replicas)
        for (device, dtype), tensors in alike.by_kind.items():
            wide = torch.promote_types(dtype, torch.float32)
            if device == _CPU:
                norms = _cpu_norms(tensors, wide)
            else:
                norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))
            norms = norms.to(group.device, group.statistics_dtype)
            square = norms.dot(norms)  # Under autocast, `@` would round float32 to 16 bits.
            shares += [square if replicas == 1 else square / replicas]
    total = reduce(add, shares) if shares else _zero(group)
    return total if gradients.scale is None else total / _scale(gradients, total) ** 2


def squared_norms(gradients: Gradients, places: Mapping[str, int], group: Group) -> Tensor:
    """As `squared_norm`, for each tensor by itself. `places` numbers the names, alike on all ranks, from 0."""
    return PerTensor(places, group).squared_norms(gradients)


@dataclass(frozen=True)
class _Kind:
    """Gradients that one foreach call can take."""

    positions: list[int]
    """Where they stand in `Gradients.tensors`."""
    places: Tensor
    replicas: int
    is_long_on_cpu: bool

    def among(self, gradients: Gradients) -> list[Tensor]:
        return [gradients.tensors[position] for position in self.positions]


class PerTensor:
    """Measures and scales gradients one by one, through vectors in which each name has its place.

    Keep it from step to step: it sorts the tensors anew only when other parameters have gradients than last time.
    """

    def __init__(self, places: Mapping[str, int], group: Group) -> None:
        self._places, self._group = places, group
        self._names: list[str] = []
        self._sorted: list[_Kind] = []

    def squared_norms(self, gradients: Gradients) -> Tensor:
        """This rank's share of each squared, unscaled norm. It is zero for a name with no gradient here."""
        totals = torch.zeros(len(self._places), dtype=self._group.statistics_dtype, device=self._group.device)
        for alike in self._sort(gradients):
            tensors = alike.among(gradients)
            wide = torch.promote_types(tensors[0].dtype, torch.float32)
            if alike.is_long_on_cpu:
                tensors = [_cpu_norms([tensor], wide) for tensor in tensors]
            norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)).to(totals)
            totals.index_add_(0, alike.places, norms.square() / alike.replicas)
        return totals / _scale(gradients, totals) ** 2

    def multiply_(self, gradients: Gradients, factors: Tensor) -> None:
        """Scales each by its own factor. No kernel takes those from the device, so CUDA starts one for each."""
        for alike in self._sort(gradients):
            tensors = alike.among(gradients)
            first = tensors[0]
            own = factors[alike.places].to(first.device, torch.promote_types(first.dtype, torch.float32))
            # CUDA would round a factor with no dimensions to float16 first, where a small one underflows.
            torch._foreach_mul_(tensors, own.split(1) if first.dtype == torch.float16 and first.ndim else own.unbind())

    def _sort(self, gradients: Gradients) -> list[_Kind]:
        if gradients.names == self._names:
            return self._sorted
        kinds: dict[tuple[Any, ...], list[int]] = {}
        for position, (name, tensor) in enumerate(zip(gradients.names, gradients.tensors, strict=True)):
            if name in self._places:
                is_long_on_cpu = tensor.is_cpu and tensor.numel() > _CPU_CHUNK
                kind = gradients.replicas[position], is_long_on_cpu, tensor.device, tensor.dtype, tensor.ndim > 0
                kinds.setdefault(kind, []).append(position)
        self._names, self._sorted = list(gradients.names), []
        for (replicas, is_long_on_cpu, *_), positions in kinds.items():
            places = torch.tensor([self._places[gradients.names[position]] for position in positions])
            on_device = places.to(self._group.device, non_blocking=True)
            self._sorted.append(_Kind(positions, on_device, replicas, is_long_on_cpu))
        return self._sorted


def _cpu_norms(tensors: list[Tensor], wide: torch.dtype) -> Tensor:
    """The norms of pieces that cover the tensors. Small tensors are joined, and long ones are cut into chunks."""
    sizes = [tensor.numel() for tensor in tensors]
    small, norms = tensors, []
    if max(sizes) >= _SMALL:
        small = []
        middling: list[Tensor] = []
        for tensor, size in zip(tensors, sizes, strict=True):
            if size > _CPU_CHUNK:
                norms += _norms_of_chunks(tensor.reshape(-1), wide)
            else:
                (small if size < _SMALL else middling).append(tensor)
        if middling:
            norms.insert(0, torch.stack(torch._foreach_norm(middling, 2, dtype=wide)))
    step = BUCKET_ELEMENTS // _SMALL
    for start in range(0, len(small), step):
        norms += _norms_of_chunks(_flatten_dense_tensors(small[start : start + step]), wide)
    return torch.cat(norms)


def _norms_of_chunks(flat: Tensor, wide: torch.dtype) -> list[Tensor]:
    norms = []
    # The kernel widens all that it is given at once, so 16-bit values go in pieces that fit the cache.
    for piece in (flat,) if flat.dtype == wide else (part.to(wide) for part in flat.split(4 * _CPU_CHUNK)):
        (size,) = piece.shape
        if rest := size % _CPU_CHUNK:
            norms += [torch.linalg.vector_norm(piece[-rest:], dim=0, keepdim=True)]
        if rest < size:
            norms += [torch.linalg.vector_norm((piece[:-rest] if rest else piece).view(-1, _CPU_CHUNK), dim=1)]
    return norms


def largest_element(gradients: Gradients, group: Group) -> Tensor:
    """The largest unscaled magnitude on this rank."""
    largest = _zero(group)
    for tensors in gradients.by_kind.values():
        largest = largest.maximum(torch.stack(torch._foreach_norm(tensors, math.inf)).max().to(largest))
    return largest / _scale(gradients, largest)


def multiply_(gradients: Gradients, factor: Tensor) -> None:
    if factor.is_cpu and factor == 1:  # there a look at the factor is free, and saves a pass over the gradients
        return
    for tensors in gradients.by_kind.values():
        multiply_tensors_(tensors, factor)


def multiply_tensors_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies tensors of one device and dtype. The factor stays on the device, so the host does not wait for it."""
    device, dtype = tensors[0].device, tensors[0].dtype
    if device.type == "cpu":  # There each tensor is a call in any case.
        torch._foreach_mul_(tensors, factor.to(device, torch.promote_types(dtype, torch.float32)))
    elif dtype == torch.float16:
        # A small factor would underflow in float16. The loss scaler's kernel takes one in float32.
        wide = factor.to(device, torch.float32)
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(wide), wide)
    else:
        # Rounding the factor to bfloat16 costs as much precision as rounding each product does.
        torch._foreach_mul_(tensors, factor.to(device, dtype))


def divide_(gradients: Gradients, count: int) -> None:
    for tensors in gradients.by_kind.values():
        torch._foreach_div_(tensors, count)


def clamp_(gradients: Gradients, bound: float, norm: Tensor) -> None:
    """Clamps each element. `bound` is in unscaled units, and `norm` is the global one."""
    if gradients.scale is None:
        for (_, dtype), tensors in gradients.by_kind.items():
            within_dtype = bound if bound <= torch.finfo(dtype).max else math.inf
            torch._foreach_clamp_min_(tensors, -within_dtype)
            torch._foreach_clamp_max_(tensors, within_dtype)
        return
    # Clamping an overflow would hide it from the loss scaler. No foreach kernel takes a bound that is on the device.
    scaled = torch.full_like(norm, bound).where(norm.isfinite(), math.inf) * _scale(gradients, norm)
    for (device, dtype), tensors in gradients.by_kind.items():
        upper = scaled.to(device, dtype)
        lower = -upper
        for tensor in tensors:
            tensor.clamp_(lower, upper)


def _scale(gradients: Gradients, like: Tensor) -> Tensor | float:
    scale = 1.0 if gradients.scale is None else gradients.scale
    return scale.to(like).reshape(()) if isinstance(scale, Tensor) else scale


def _zero(group: Group) -> Tensor:
    return torch.zeros((), dtype=group.statistics_dtype, device=group.device)
