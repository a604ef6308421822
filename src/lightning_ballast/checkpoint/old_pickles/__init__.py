"""Opens the pickles of the releases 632921e and 72aaecd, which name private classes by their modules.

This migration is closed. Its names are those that the two releases wrote, and they never follow a move or a rename.

A public class is found by its name, and a private one gets a stand-in. Pickle offers no way past a class that still has
both its old module and its old name, so that class stands in for itself. If it can no longer do so, rename it.
"""

import sys
from collections import ChainMap
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_ballast"
_ERRORS = (
    "BadStepError BallastError CheckpointError ConfigurationError DivergenceError NonFiniteError Preempted "
    "ReplicaMismatchError StorageError UnsupportedError UnusedParametersError"
)
_CLASSES = {
    # Both releases wrote these.
    "checkpoint.average_state": "AverageState",
    "checkpoint.foreign": "ForeignAverage",
    "errors": _ERRORS,
    "patching": "ModuleHook",
    "rules.clipping": "AdaptiveNorm ByValue FixedNorm PerTensorNorm PercentileNorm ZScoreNorm",
    "rules.decay": "ConstantDecay CosineDecay HalfLife PowerDecay WarmupDecay",
    "rules.freezing": "Plateaus ThawGradually ThawOnPlateau Window",
    "rules.spikes": "Outliers Series",
    "shardwise.average": "Average AverageLocation Storage",
    "shardwise.transfer": "Part",
    "strategy.group": "Group",
    "strategy.layout": "Layout",
    "transforms.modules": "BatchScaler FieldScaler OneHotDecoder",
    "transforms.specs": "FieldSpec",
    # 632921e wrote these.
    "callbacks.averaging": "Tracker",
    "callbacks.ema": "EMA",
    "callbacks.ema_teacher": "EMATeacher",
    "callbacks.embedding_cache": "EmbeddingCache",
    "callbacks.gradient_clip": "GradientClip _Record",
    "callbacks.input_normalizer": "InputNormalizer",
    "callbacks.layer_freezer": "LayerFreezer",
    "callbacks.non_finite_guard": "NonFiniteGuard _Counts",
    "callbacks.posthoc_ema": "PostHocEMA",
    "callbacks.recording": "Embeddings Recorder",
    "callbacks.spike_detector": "Detector History",
    "callbacks.spike_rollback": "SpikeRollback _Counts",
    "callbacks.step_timer": "StepTimer Timings",
    "callbacks.unused_parameters": "UnusedParameters",
    "callbacks.usage_report": "UsageReport",
    "step.phases": "Readings Verdict",
    # 72aaecd wrote these.
    "callbacks.averaging.ema": "EMA",
    "callbacks.averaging.posthoc": "PostHocEMA",
    "callbacks.averaging.teacher": "EMATeacher",
    "callbacks.averaging.tracker": "Track",
    "callbacks.base": "StepCallback",
    "callbacks.blackbox.box": "BlackBox",
    "callbacks.clipping.clip": "GradientClip",
    "callbacks.clipping.clippers": "Record",
    "callbacks.embeddings.cache": "EmbeddingCache",
    "callbacks.embeddings.recording": "Embeddings Recorder",
    "callbacks.freezing.freezer": "LayerFreezer",
    "callbacks.freezing.memory": "Memory",
    "callbacks.layer_stats": "LayerStats",
    "callbacks.normalizing": "InputNormalizer",
    "callbacks.preemption.stopping": "Preemption",
    "callbacks.recovery.detector": "Detector History",
    "callbacks.recovery.guard": "NonFiniteGuard _Counts",
    "callbacks.recovery.rollback": "SpikeRollback _Counts",
    "callbacks.replicas.check": "ReplicaCheck",
    "callbacks.resume.exact": "ExactResume",
    "callbacks.timing.timer": "StepTimer Timings",
    "callbacks.unused.report": "UsageReport",
    "callbacks.unused.watcher": "UnusedParameters",
    "callbacks.watchdog.watchdog": "Watchdog",
    "core.feature": "LastModel",
    "core.phases": "Readings Verdict",
    "locations": "Url",
}


class _Fields:
    """Stands for an object of a private class, and holds what the pickle gives it."""


class _Average:
    def __init__(self, group: Any, parts: dict[str, Any]) -> None:
        self.group, self.parts = group, parts


class _Group:
    def __init__(self, rank: int, size: int, device: Any) -> None:
        self.rank, self.size, self.device = rank, size, device


_STAND_INS: dict[str, Any] = {
    "Average": _Average,
    "Group": _Group,
    "LastModel": _Fields,
    "Embeddings": ChainMap,
    "ModuleHook": lambda: nullcontext().__exit__,
    "Recorder": lambda: nullcontext().__exit__,
}
"""The pickles call these, and give fields to all others. The last three are in a model that was pickled in mid-run."""


def register_modules() -> None:
    """Lets pickle find the old names. Call it once the package is imported. It imports nothing."""
    for path, names in _CLASSES.items():
        module = sys.modules.setdefault(f"{_PACKAGE}.{path}", ModuleType(f"{_PACKAGE}.{path}"))
        if any(name not in vars(module) for name in names.split()):
            vars(module)["__getattr__"] = partial(_find_class, path)


def fetched(value: Any) -> Any:
    """Reads one of the placeholders that Lightning puts for tensors when it unpickles a checkpoint under FSDP."""
    return value._load_tensor() if hasattr(type(value), "_load_tensor") else value


def _find_class(path: str, name: str) -> Any:
    if name not in _CLASSES[path].split():
        raise AttributeError(f"module '{_PACKAGE}.{path}' has no attribute {name!r}")
    package = sys.modules[_PACKAGE]
    for public in (package, package.rules):
        if name in public.__all__:
            return getattr(public, name)
    return _STAND_INS.get(name, _Fields)
