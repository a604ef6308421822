"""Tells the tensors whose values can be copied out and back in from those that must be kept whole."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor whose values are kept elsewhere."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Blank":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def fits(self, value: Any) -> bool:
        return is_plain(value) and (value.shape, value.dtype) == (self.shape, self.dtype)


def kinds_of(tensors: Collection[Tensor]) -> list[Any]:
    """It stays equal while a `Blank` of each tensor would."""
    return list(map(attrgetter("shape", "dtype", "device"), tensors))


def sizes_and_dtypes(tensors: Collection[Tensor]) -> tuple[list[int], list[torch.dtype]]:
    """Far cheaper than `kinds_of`, and enough to notice a cast or a cut that was assigned to `.data`."""
    return list(map(Tensor.numel, tensors)), list(map(attrgetter("dtype"), tensors))


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor in which each element has its own memory, so that `copy_` can fill it."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return value.is_contiguous() or all(
        step or size < 2 for step, size in zip(value.stride(), value.shape, strict=True)
    )


def local_values(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor
