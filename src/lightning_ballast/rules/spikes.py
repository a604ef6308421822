"""What counts as a spike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_ballast.arguments import Count, number, whole_number
from lightning_ballast.errors import ConfigurationError

_SMALLEST_SPREAD = 1e-8


@dataclass
class Outliers:
    """A value is a spike when it is more than `sigmas` standard deviations above the mean of the healthy ones.

    Args:
        sigmas: The distance from the mean.
        window: How many of the latest healthy steps count.
        warmup_steps: How many are needed.
        min_loss_spread: The loss's deviation is taken to be at least this share of its mean, since a series that
            is almost constant would make a spike of any ripple.
        min_norm_spread: The same for the gradient norm.
        shift_steps: When this many steps in a row stay high on weights that were just restored, the data has
            changed and not the model, and their level is the new normal.
        severe_ratio: An outlier is severe above this many times the highest mean that the run has had. It never
            widens the limit, and never becomes the new normal.
    """

    sigmas: float = 6.0
    window: Count = 128
    warmup_steps: Count = 64
    min_loss_spread: float = 0.05
    min_norm_spread: float = 0.25
    shift_steps: Count = 4
    severe_ratio: float = 10.0

    def __post_init__(self) -> None:
        self.sigmas = number("sigmas", self.sigmas, above=0)
        self.window = whole_number("window", self.window, at_least=2)
        self.warmup_steps = whole_number("warmup_steps", self.warmup_steps, at_least=2)
        if self.warmup_steps > self.window:
            raise ConfigurationError(
                f"`warmup_steps={self.warmup_steps}` can never be reached with `window={self.window}`. "
                "Make it no larger than the window."
            )
        self.min_loss_spread = number("min_loss_spread", self.min_loss_spread, at_least=0)
        self.min_norm_spread = number("min_norm_spread", self.min_norm_spread, at_least=0)
        self.shift_steps = whole_number("shift_steps", self.shift_steps, at_least=1)
        self.severe_ratio = number("severe_ratio", self.severe_ratio, at_least=1)


def severity(value: float | None) -> float:
    """Orders losses or norms from none at all to those that are not finite.

    >>> [severity(value) for value in (None, 2.0, math.nan, -math.inf)]
    [-inf, 2.0, inf, inf]
    """
    if value is None:
        return -math.inf
    return value if math.isfinite(value) else math.inf


@dataclass(frozen=True)
class Series:
    """The recent values of one quantity."""

    values: tuple[float, ...] = ()
    peak: float = 0.0
    """The highest size that their mean has had."""

    def limit(self, rule: Outliers, min_spread: float) -> float:
        """
        >>> round(Series((2.0, 2.0)).limit(Outliers(warmup_steps=2), min_spread=0.05), 6)
        2.6
        """
        values = self.values[-int(rule.window) :]
        if (count := len(values)) < rule.warmup_steps:
            return math.inf
        mean = math.fsum(values) / count
        spread = math.dist(values, (mean,) * count) / count**0.5
        return mean + rule.sigmas * max(spread, min_spread * abs(mean), _SMALLEST_SPREAD)

    def extended(self, rule: Outliers, value: float | None) -> "Series":
        if value is None or not -math.inf < value < math.inf:
            return self
        values = (*self.values, value)[-int(rule.window) :]
        is_warm = (count := len(values)) >= rule.warmup_steps
        return Series(values, max(self.peak, abs(math.fsum(values) / count)) if is_warm else self.peak)

    def shifted(self, recent: Sequence[float]) -> "Series":
        """Moved to the level of `recent`."""
        if not self.values or not recent:
            return self
        old, new = statistics.fmean(self.values), statistics.median(recent)
        stretch = new / old if 0 < old < new else 1.0
        return replace(self, values=tuple(new + (value - old) * stretch for value in self.values))
