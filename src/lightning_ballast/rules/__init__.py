"""The maths of the callbacks, with no Trainer and no engine."""

from lightning_ballast.rules.clipping import (
    AdaptiveNorm,
    ByValue,
    FixedNorm,
    NormRule,
    PercentileNorm,
    PerTensorNorm,
    ZScoreNorm,
)
from lightning_ballast.rules.decay import ConstantDecay, CosineDecay, DecayRule, HalfLife, PowerDecay, WarmupDecay
from lightning_ballast.rules.freezing import ThawGradually, ThawOnPlateau
from lightning_ballast.rules.items import LabelCount
from lightning_ballast.rules.spikes import Outliers

__all__ = [
    "AdaptiveNorm",
    "ByValue",
    "ConstantDecay",
    "CosineDecay",
    "DecayRule",
    "FixedNorm",
    "HalfLife",
    "LabelCount",
    "NormRule",
    "Outliers",
    "PerTensorNorm",
    "PercentileNorm",
    "PowerDecay",
    "ThawGradually",
    "ThawOnPlateau",
    "WarmupDecay",
    "ZScoreNorm",
]
