"""Which run a checkpoint continues. It tells the tip of the live branch from a higher step that was abandoned."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_ballast.checkpoint.state import NOTES_KEY, check_fields

UNKNOWN_BRANCH = ""
"""That of a checkpoint with no lineage, as releases before it and runs without Ballast write."""


@dataclass
class Lineage:
    """The descent of one start of a job. Only rank 0's is read back, so the ranks need not agree on it."""

    branch: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Each start begins a branch of its own."""
    order: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    """Higher for a later branch. It begins as the time in milliseconds, and is raised above all that the run meets."""
    saves: int = 0
    """The branch's saves so far, which order those of one step."""
    ancestors: dict[str, int] = field(default_factory=dict)
    """The earlier branches, each with the step at which this one's past leaves it."""
    in_doubt: bool = False
    """Whether the weights were in doubt at the save."""

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Lineage | None":
        notes = checkpoint.get(NOTES_KEY)
        if (saved := notes.get("lineage") if isinstance(notes, Mapping) else None) is None:
            return None
        kinds = {"branch": str, "order": int, "saves": int, "ancestors": dict, "in_doubt": bool}
        check_fields(saved, NOTES_KEY, **kinds)
        check_fields(saved["ancestors"], NOTES_KEY, **{str(branch): int for branch in saved["ancestors"]})
        return cls(**{name: saved[name] for name in kinds})

    @classmethod
    def after(cls, parent: "Lineage | None", step: int) -> "Lineage":
        """That of a run which goes on from `step` of `parent`."""
        if parent is None:
            return cls(ancestors={UNKNOWN_BRANCH: step})
        child = cls(ancestors=parent.ancestors | {parent.branch: step})
        child.come_after(parent)
        return child

    def again(self) -> "Lineage":
        """That of a run which goes on from this one in memory."""
        return replace(self, order=max(self.order, Lineage().order))

    def come_after(self, other: "Lineage") -> None:
        """Makes this branch the later one, whatever the clocks of the two machines say."""
        if other.branch != self.branch:
            self.order = max(self.order, other.order + 1)

    def continues(self, other: "Lineage | None", step: int) -> bool:
        """Whether that step of `other` is on this branch, or in its past."""
        branch = UNKNOWN_BRANCH if other is None else other.branch
        return branch == self.branch or step <= self.ancestors.get(branch, -1)
