"""Measures and changes this rank's gradients, without making the host wait for the accelerator."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_ballast.strategy import Gradients, Group

# The CPU kernel adds in fp32, one element after another, and is 0.25% off at 38 million elements.
_CPU_CHUNK = 2**16


def squared_norm(gradients: Gradients, group: Group) -> Tensor:
    """This rank's share of the squared, unscaled global norm: the sum over ranks counts each replica once."""
    kinds: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = {}
    for tensor, replicas in zip(gradients.tensors, gradients.replicas, strict=True):
        pieces = kinds.setdefault((tensor.device, tensor.dtype, replicas), [])
        if tensor.is_cpu and tensor.numel() > _CPU_CHUNK:
            pieces.extend(tensor.reshape(-1).split(_CPU_CHUNK))
        else:
            pieces.append(tensor)
    total = _zero(group)
    for (_, dtype, replicas), pieces in kinds.items():
        norms = torch._foreach_norm(pieces, 2, dtype=torch.promote_types(dtype, torch.float32))
        total += torch.stack(norms).to(total).square().sum() / replicas
    return total / _scale(gradients, total) ** 2


def largest_element(gradients: Gradients, group: Group) -> Tensor:
    """The largest unscaled magnitude on this rank."""
    largest = _zero(group)
    for tensors in _by_kind(gradients.tensors).values():
        largest = largest.maximum(torch.stack(torch._foreach_norm(tensors, math.inf)).max().to(largest))
    return largest / _scale(gradients, largest)


def multiply_(gradients: Gradients, factor: Tensor) -> None:
    for (device, dtype), tensors in _by_kind(gradients.tensors).items():
        local = factor.to(device, torch.promote_types(dtype, torch.float32))
        # On the CPU a look at the factor is free, and saves a pass over the gradients.
        if device.type != "cpu" or local != 1:
            torch._foreach_mul_(tensors, local)


def clamp_(gradients: Gradients, bound: Tensor) -> None:
    """`bound` is in unscaled units."""
    scaled = bound * _scale(gradients, bound)
    for (device, dtype), tensors in _by_kind(gradients.tensors).items():
        upper = scaled.to(device, dtype)
        lower = -upper
        for tensor in tensors:
            tensor.clamp_(lower, upper)


def _by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return kinds


def _scale(gradients: Gradients, like: Tensor) -> Tensor | float:
    scale = 1.0 if gradients.scale is None else gradients.scale
    return scale.to(like).reshape(()) if isinstance(scale, Tensor) else scale


def _zero(group: Group) -> Tensor:
    return torch.zeros((), dtype=group.statistics_dtype, device=group.device)
