"""How much of the old average an update keeps, and how snapshots of `PowerDecay` mix into any other width."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from typing_extensions import override

from lightning_ballast.arguments import Count, number, whole_number

Profile = tuple[int, float]
"""The steps that an average covers, and its exponent."""


class DecayRule(ABC):
    """The decay of an average at each step. Subclass this for a schedule of your own.

    A rule keeps no state, so it resumes by itself.
    """

    @abstractmethod
    def per_step(self, steps_before: int) -> float:
        """The decay of one applied step, when `steps_before` others have passed since the average began."""

    def over(self, stride: int, steps: int) -> float:
        """The decay of an update that stands for the last `stride` of `steps` steps, with the horizon unchanged."""
        return self.per_step(steps - 1) ** stride


@dataclass
class ConstantDecay(DecayRule):
    """The same decay at every step.

    Args:
        decay: The share of the old average that one step keeps.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        self.decay = number("decay", self.decay, at_least=0, below=1)

    @override
    def per_step(self, steps_before: int) -> float:
        return self.decay


@dataclass
class WarmupDecay(ConstantDecay):
    """Rises from 0.1 to `decay`, so that the initial weights are soon forgotten.

    Args:
        decay: The final decay. After n steps, the decay is `min(decay, (1 + n) / (10 + n))`.

    Examples:
        >>> WarmupDecay(0.999).per_step(0), WarmupDecay(0.999).per_step(10**6)
        (0.1, 0.999)
    """

    @override
    def per_step(self, steps_before: int) -> float:
        return min(self.decay, (1 + steps_before) / (10 + steps_before))


@dataclass
class HalfLife(DecayRule):
    """The share of a set of weights in the average halves every `steps` applied steps.

    Args:
        steps: The half-life, in applied steps.

    Examples:
        >>> HalfLife(1).per_step(0)
        0.5
    """

    steps: float

    def __post_init__(self) -> None:
        self.steps = number("steps", self.steps, above=0)

    @override
    def per_step(self, steps_before: int) -> float:
        return 2 ** (-1 / self.steps)


@dataclass
class CosineDecay(DecayRule):
    """Goes from `first` to `last` over `steps` steps, and stays there.

    Args:
        first: The decay of the first step.
        last: The decay at the end of the cosine.
        steps: The cosine's length, in applied steps.

    Examples:
        >>> [CosineDecay(0.5, 1, 2).per_step(step) for step in range(4)]
        [0.5, 0.75, 1.0, 1.0]
    """

    first: float = 0.996
    last: float = 1.0
    steps: Count = 100_000

    def __post_init__(self) -> None:
        self.first = number("first decay", self.first, at_least=0, at_most=1)
        self.last = number("last decay", self.last, at_least=0, at_most=1)
        self.steps = whole_number("steps", self.steps, at_least=1)

    @override
    def per_step(self, steps_before: int) -> float:
        return self.last - (self.last - self.first) * (1 + math.cos(math.pi * min(steps_before / self.steps, 1))) / 2


@dataclass
class PowerDecay(DecayRule):
    """The average's width stays the share `sigma_rel` of the steps so far, and the initial weights count nothing.

    Args:
        sigma_rel: The average's width as a share of the run, up to 0.2887.
    """

    sigma_rel: float = 0.05

    def __post_init__(self) -> None:
        self.sigma_rel = number("sigma_rel", self.sigma_rel, above=0, at_most=0.2887)

    @override
    def per_step(self, steps_before: int) -> float:
        return self.over(1, steps_before + 1)

    @override
    def over(self, stride: int, steps: int) -> float:
        return (1 - stride / steps) ** (exponent(self.sigma_rel) + 1)


@lru_cache
def exponent(sigma_rel: float) -> float:
    """Returns the exponent of the power-function average of that width (Karras et al., 2024).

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
    """The inner product of two profiles. It takes a ratio of times, since the powers themselves overflow."""
    (early, early_exponent), (late, late_exponent) = sorted((first, second))
    scale = (early_exponent + 1) * (late_exponent + 1) / (early_exponent + late_exponent + 1)
    return scale * (early / late) ** late_exponent / late
