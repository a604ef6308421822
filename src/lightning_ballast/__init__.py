"""Training callbacks for PyTorch Lightning that stay exact on every engine and across a resume."""

from importlib import import_module
from types import ModuleType

from lightning_ballast import rules
from lightning_ballast.callbacks.ema import EMA
from lightning_ballast.callbacks.ema_teacher import EMATeacher
from lightning_ballast.callbacks.embedding_cache import EmbeddingCache
from lightning_ballast.callbacks.gradient_clip import GradientClip
from lightning_ballast.callbacks.input_normalizer import InputNormalizer
from lightning_ballast.callbacks.layer_freezer import LayerFreezer
from lightning_ballast.callbacks.non_finite_guard import NonFiniteGuard
from lightning_ballast.callbacks.posthoc_ema import PostHocEMA
from lightning_ballast.callbacks.spike_rollback import SpikeRollback
from lightning_ballast.callbacks.step_timer import StepTimer, Timings
from lightning_ballast.callbacks.unused_parameters import UnusedParameters
from lightning_ballast.callbacks.usage_report import UsageReport
from lightning_ballast.checkpoint.reading import latest_checkpoint, load_averaged, load_normalizer
from lightning_ballast.errors import (
    BallastError,
    CheckpointError,
    ConfigurationError,
    DivergenceError,
    NonFiniteError,
    StorageError,
    UnsupportedError,
    UnusedParametersError,
)
from lightning_ballast.transforms import BatchScaler, FieldScaler, OneHotDecoder

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "BallastError",
    "BatchScaler",
    "CheckpointError",
    "ConfigurationError",
    "DivergenceError",
    "EMATeacher",
    "EmbeddingCache",
    "FieldScaler",
    "GradientClip",
    "InputNormalizer",
    "LayerFreezer",
    "NonFiniteError",
    "NonFiniteGuard",
    "OneHotDecoder",
    "PostHocEMA",
    "SpikeRollback",
    "StepTimer",
    "StorageError",
    "Timings",
    "UnsupportedError",
    "UnusedParameters",
    "UnusedParametersError",
    "UsageReport",
    "latest_checkpoint",
    "load_averaged",
    "load_normalizer",
    "rules",
]


def __getattr__(name: str) -> ModuleType:
    """`lb.testing` is imported on first use, so that training jobs do not pay for it."""
    if name == "testing":
        return import_module(f"{__name__}.testing")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
