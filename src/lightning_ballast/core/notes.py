"""What a checkpoint records of the run itself, whichever of Ballast's callbacks are on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ballast.checkpoint.state import NOTES_KEY, check_fields, check_version, seal
from lightning_ballast.errors import CheckpointError

Rates = list[list[float | None]]
"""The learning rate of each group of each optimizer."""


@dataclass
class RunNotes:
    loss_divisor: int = 1
    """A run that began with DeepSpeed's second division of the loss keeps dividing by that number."""
    configured_rates: list[Rates] = field(default_factory=list)
    """The rates that the user's code has given the optimizers. The Tuner adds a second set, which comes last."""
    step_history: dict[str, Any] | None = None
    """The steps that each parameter has missed, on an engine that keeps one count for many."""

    def entry(self) -> dict[str, Any]:
        """Returns what to add to a checkpoint."""
        return {NOTES_KEY: seal(asdict(self))}

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "RunNotes | None":
        """Returns None for a checkpoint of an earlier release, or one that was saved without Ballast."""
        if (saved := checkpoint.get(NOTES_KEY)) is None:
            return None
        check_version(saved, NOTES_KEY)
        divisor, rates = saved.get("loss_divisor"), saved.get("configured_rates")
        if not (isinstance(divisor, int) and divisor >= 1 and isinstance(rates, list)):
            raise CheckpointError(f"The entry {NOTES_KEY!r} of the checkpoint is damaged: {saved!r}. Use another one.")
        if (history := saved.get("step_history")) is not None:
            check_fields(history, NOTES_KEY, unstepped=list, missed_steps=dict)
        return cls(divisor, rates, history)
