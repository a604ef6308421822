"""Works on many tensors in a few kernels.

On CUDA, a `torch._foreach_*` call falls back to one kernel for each tensor, and says nothing of it, unless all its
tensors have one device and dtype, and those that are paired have the same strides.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Copier:
    """Copies into the same targets again and again, from sources of the same kinds. It sorts them only once."""

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        kinds: dict[tuple[Any, ...], list[int]] = {}
        for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
            kind = target.device, target.dtype, source.device, source.dtype, target.stride() == source.stride()
            kinds.setdefault(kind, []).append(index)
        self._alike = [([targets[index] for index in indices], indices) for indices in kinds.values()]

    def copy_(self, sources: Sequence[Tensor]) -> None:
        for targets, indices in self._alike:
            torch._foreach_copy_(targets, [sources[index] for index in indices])


def copy_(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a target and its source."""
    if listed := list(pairs):
        targets, sources = zip(*listed, strict=True)
        Copier(targets, sources).copy_(sources)


def multiply_(tensors: list[Tensor], factor: Tensor) -> None:
    """The tensors are of one kind. The factor stays on the device, so the host does not wait for it."""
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
