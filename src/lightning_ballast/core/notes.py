"""What a checkpoint records of the run itself, whichever of Ballast's callbacks are on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ballast import log
from lightning_ballast.checkpoint.lineage import Lineage
from lightning_ballast.checkpoint.state import NOTES_KEY, check_fields, check_version, seal
from lightning_ballast.errors import CheckpointError

Rates = list[list[float | None]]
"""The learning rate of each group of each optimizer."""


@dataclass
class RunNotes:
    """What a resumed run must know of the earlier one, although it belongs to no callback."""

    loss_divisor: int = 1
    """A run that began with DeepSpeed's second division of the loss keeps dividing by that number."""
    configured_rates: list[Rates] = field(default_factory=list)
    """The rates that the user's code has given the optimizers. The Tuner adds a second set, which comes last."""
    step_history: dict[str, Any] | None = None
    """The steps that each parameter has missed, on an engine that keeps one count for many."""
    lineage: Lineage = field(default_factory=Lineage)
    ended_by: str | None = None
    """The callback that has ended the run for good, with its settings."""

    def entry(self) -> dict[str, Any]:
        """Returns what to add to a checkpoint."""
        return {NOTES_KEY: seal(asdict(self))}

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "RunNotes":
        """Reads a checkpoint's notes. One from an earlier release, or saved without Ballast, shows only the divisor."""
        if (saved := checkpoint.get(NOTES_KEY)) is None:
            return cls(_divisor_without_notes(checkpoint))
        check_version(saved, NOTES_KEY)
        divisor, rates = saved.get("loss_divisor"), saved.get("configured_rates")
        if not (isinstance(divisor, int) and divisor >= 1 and isinstance(rates, list)):
            raise CheckpointError(f"The entry {NOTES_KEY!r} of the checkpoint is damaged: {saved!r}. Use another one.")
        if (history := saved.get("step_history")) is not None:
            check_fields(history, NOTES_KEY, unstepped=list, missed_steps=dict)
        ended_by = saved.get("ended_by")
        return cls(divisor, rates, history, ended_by=ended_by if isinstance(ended_by, str) else None)


def warn_of_the_scale(divisor: int) -> None:
    """Tells the user that a resumed run keeps a `loss_divisor`."""
    log.warning(
        f"This run began while Lightning and DeepSpeed both divided the loss by {divisor}. It keeps that scale, so "
        f"its gradients stay 1/{divisor} of DDP's. For the full scale, start a new run from its weights."
    )


def _divisor_without_notes(checkpoint: Mapping[str, Any]) -> int:
    """The second division in a run that left no notes. Those releases removed it if they stored this key."""
    if "ballast.ExactResume" in checkpoint.get("callbacks", {}):
        return 1
    return int(checkpoint.get("ds_config", {}).get("gradient_accumulation_steps", 1))
