"""Opens callbacks that the first release pickled, as `save_hyperparameters` may have done inside a checkpoint.

A pickle names each class by its module, and each attribute by its name, and some of those have changed.
"""

import sys
from importlib import import_module
from typing import Any

from lightning_ballast.core import LastModel

_PACKAGE = "lightning_ballast"
_MODULES = {
    "callbacks.ema": "callbacks.averaging.ema",
    "callbacks.ema_teacher": "callbacks.averaging.teacher",
    "callbacks.embedding_cache": "callbacks.embeddings.cache",
    "callbacks.gradient_clip": "callbacks.clipping.clip",
    "callbacks.input_normalizer": "callbacks.normalizing",
    "callbacks.layer_freezer": "callbacks.freezing.freezer",
    "callbacks.non_finite_guard": "callbacks.recovery.guard",
    "callbacks.posthoc_ema": "callbacks.averaging.posthoc",
    "callbacks.recording": "callbacks.embeddings.recording",
    "callbacks.spike_detector": "callbacks.recovery.detector",
    "callbacks.spike_rollback": "callbacks.recovery.rollback",
    "callbacks.step_timer": "callbacks.timing.timer",
    "callbacks.unused_parameters": "callbacks.unused.watcher",
    "callbacks.usage_report": "callbacks.unused.report",
    "step.phases": "core.phases",
    "step": "core",
}
_CLASSES = {
    ("callbacks.averaging", "Tracker"): ("callbacks.averaging.tracker", "Track"),
    ("callbacks.clipping", "GradientClip"): ("callbacks.clipping.clip", "GradientClip"),
    ("callbacks.clipping", "_Record"): ("callbacks.clipping.clippers", "Record"),
    ("callbacks.clipping.clip", "_Record"): ("callbacks.clipping.clippers", "Record"),
    ("shardwise.average", "Storage"): ("shardwise.average", "AverageLocation"),
}
_ATTRIBUTES = {"_trackers": "_tracks", "_notes": "step_history", "storage": "location"}


def register_former_modules() -> None:
    for former, present in _MODULES.items():
        sys.modules[f"{_PACKAGE}.{former}"] = import_module(f"{_PACKAGE}.{present}")
    for (former_module, former), (module, name) in _CLASSES.items():
        setattr(import_module(f"{_PACKAGE}.{former_module}"), former, vars(import_module(f"{_PACKAGE}.{module}"))[name])


def with_present_names(state: dict[str, Any]) -> dict[str, Any]:
    """Takes the attributes of an unpickled object."""
    renamed = {_ATTRIBUTES.get(name, name): value for name, value in state.items()}
    if renamed.get("_model", ...) is None:
        renamed["_model"] = LastModel()
    return renamed
