"""What counts as a spike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_ballast.arguments import number, whole_number
from lightning_ballast.errors import ConfigurationError

Series = tuple[float, ...]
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
        max_shift: But only if that level is at most this many times the old one.
    """

    sigmas: float = 6.0
    window: int = 128
    warmup_steps: int = 64
    min_loss_spread: float = 0.05
    min_norm_spread: float = 0.25
    shift_steps: int = 4
    max_shift: float = 10.0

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
        self.max_shift = number("max_shift", self.max_shift, at_least=1)

    def limit(self, series: Series, min_spread: float) -> float:
        """
        >>> round(Outliers(warmup_steps=2).limit((2.0, 2.0), min_spread=0.05), 6)
        2.6
        """
        series = series[-self.window :]
        if len(series) < self.warmup_steps:
            return math.inf
        mean = math.fsum(series) / len(series)
        spread = math.dist(series, [mean] * len(series)) / math.sqrt(len(series))
        return mean + self.sigmas * max(spread, min_spread * abs(mean), _SMALLEST_SPREAD)

    def extended(self, series: Series, value: float | None) -> Series:
        return series if value is None or not math.isfinite(value) else (*series, value)[-self.window :]

    def shifted(self, series: Series, recent: Sequence[float]) -> Series | None:
        """The series moved to the level of `recent`, or None if that is too far to believe."""
        if len(series) < self.warmup_steps or not recent:
            return series
        old, new = statistics.fmean(series), statistics.median(recent)
        if not all(value - old <= (self.max_shift - 1) * abs(old) for value in recent):
            return None
        stretch = new / old if 0 < old < new else 1.0
        return tuple(new + (value - old) * stretch for value in series)
