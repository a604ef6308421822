"""Rebuilds a power-function average of any width from snapshots of others (Karras et al., 2024)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Profile = tuple[int, float]
"""The steps that an average covers, and its exponent."""


@lru_cache
def exponent(sigma_rel: float) -> float:
    """
    >>> round(exponent(0.05), 5), round(exponent(0.10), 5)
    (16.9722, 6.9372)
    """
    return float(np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max())


def mixture(snapshots: Sequence[Profile], target: Profile) -> list[float]:
    """The weights, which add up to 1, with which the snapshots come closest to the target."""
    gram = np.array([[_overlap(first, second) for second in snapshots] for first in snapshots])
    weights = np.linalg.lstsq(gram, np.array([_overlap(each, target) for each in snapshots]), rcond=None)[0]
    return (weights / weights.sum()).tolist()


def misfit(snapshots: Sequence[Profile], weights: Sequence[float], target: Profile) -> float:
    """How far the mixture's profile is from the target's, as a share of that."""
    terms = [*zip(snapshots, weights, strict=True), (target, -1.0)]
    squared = sum(first * second * _overlap(one, other) for one, first in terms for other, second in terms)
    return (max(squared, 0) / _overlap(target, target)) ** 0.5


def _overlap(first: Profile, second: Profile) -> float:
    """With a ratio of times, since the powers themselves overflow."""
    (early, early_exponent), (late, late_exponent) = sorted((first, second))
    scale = (early_exponent + 1) * (late_exponent + 1) / (early_exponent + late_exponent + 1)
    return scale * (early / late) ** late_exponent / late
