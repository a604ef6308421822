"""Which buffers have an average, and what takes the place of those that follow from a weight."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NO_STATISTIC = re.compile(
    r"""
      (^|\.)parametrizations\.                  # the state of any parametrization, such as `orthogonal`'s base
    | _[uv]$                                    # the vectors of the older `spectral_norm`
    | mask$                                     # pruning's masks, and any other
    | (fake_quant|activation_post_process)\.    # the ranges and scales of quantization-aware training
    """,
    re.VERBOSE,
)
_POWER_ITERATIONS = 200


def is_statistic(buffer: str) -> bool:
    """Whether a blend of a buffer's values at several steps still makes sense, as far as its name tells.

    >>> is_statistic("norm.running_var"), is_statistic("linear.weight_mask")
    (True, False)
    """
    return _NO_STATISTIC.search(buffer) is None


@dataclass(frozen=True)
class SpectralNorm:
    """The names of a weight that is divided by its largest singular value, and of the vectors that estimate that."""

    weight: str
    left: str
    right: str


def spectral_norms(averaged: Collection[str], known: Collection[str]) -> list[SpectralNorm]:
    """Finds both of torch's kinds by their names alone, so that an export needs no model."""
    found = []
    for name in averaged:
        if name.endswith("_orig"):
            found.append(SpectralNorm(name, *(name.removesuffix("orig") + side for side in "uv")))
        elif name.endswith(".original"):
            found.append(SpectralNorm(name, *(name.removesuffix("original") + f"0._{side}" for side in "uv")))
    return [each for each in found if each.left in known and each.right in known]


def singular_vectors(weight: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors for an averaged weight, from a power iteration that starts at the live ones.

    Evaluation does not iterate. Vectors that belong to another weight give too small a value, and the error
    multiplies from layer to layer.
    """
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    left, right = left.to(weight), right.to(weight)
    # The normalised dimension is 0, or 1 in a transposed convolution. The live vectors fit only the right one.
    matrices = [weight.movedim(dim, 0).reshape(size, -1) for dim, size in enumerate(weight.shape) if size == len(left)]
    with torch.autocast(weight.device.type, enabled=False):
        matrix = max(matrices, key=lambda each: float(torch.vdot(left, each @ right).abs()))
        for _ in range(_POWER_ITERATIONS):
            right = normalize(matrix.H @ left, dim=0)
            left = normalize(matrix @ right, dim=0)
    return left, right
