"""One run of some features, whatever loop drives it.

To write a feature, read `feature.py`, `phases.py` and `host.py`. `step.py` shows the order of a training step.
"""

from lightning_ballast.core.capabilities import (
    Accumulation,
    Batches,
    Capability,
    Counters,
    Event,
    Loaders,
    Progress,
    Reruns,
    Restarting,
    Resuming,
    Saving,
    Validations,
)
from lightning_ballast.core.feature import Feature, LastModel, Run, SavedFeature
from lightning_ballast.core.host import Host
from lightning_ballast.core.pending_saves import PendingSave, SaveOutcome
from lightning_ballast.core.phases import Batch, Phases, Readings, Step, Verdict
from lightning_ballast.state import Rewindable

__all__ = [
    "Accumulation",
    "Batch",
    "Batches",
    "Capability",
    "Counters",
    "Event",
    "Feature",
    "Host",
    "LastModel",
    "Loaders",
    "PendingSave",
    "Phases",
    "Progress",
    "Readings",
    "Reruns",
    "Restarting",
    "Resuming",
    "Rewindable",
    "Run",
    "SaveOutcome",
    "SavedFeature",
    "Saving",
    "Step",
    "Validations",
    "Verdict",
]
