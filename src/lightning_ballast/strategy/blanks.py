"""Tells the tensors whose values can be copied out and back in from those that must be kept whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorSpec:
    """The kind of a tensor whose values are kept elsewhere."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def fits(self, value: Any) -> bool:
        return is_plain(value) and (value.shape, value.dtype) == (self.shape, self.dtype)


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor in which each element has its own memory, so that `copy_` can fill it."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return value.is_contiguous() or all(
        step or size < 2 for step, size in zip(value.stride(), value.shape, strict=True)
    )


def is_bulky(value: Any) -> bool:
    """Whether it is a plain tensor and no scalar, as an optimizer's moments are and its step counts are not."""
    return is_plain(value) and value.ndim > 0


def local_values(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor
