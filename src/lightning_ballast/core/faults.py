"""What is known of the cause of a bad step."""

from dataclasses import dataclass, field
from typing import Any

from lightning_ballast import names


@dataclass
class Fault:
    """It is the same on all ranks."""

    step: int
    optimizer: int
    norm: float
    epoch: int | None
    batch: int
    """Of several micro-batches, the one with the worst loss."""
    losses: list[float | None]
    """Each rank's."""
    ranks: list[int]
    """Those at fault. Reduced gradients do not tell where they came from, so there may be none."""
    modules: list[str]
    """Those that carry the bad or excess gradient, with the likeliest origin first."""
    parameters: list[str]
    """Those whose gradient is not finite, in the model's order."""
    findings: dict[str, Any] = field(default_factory=dict)
    """The further fields from an investigation,"""
    conclusion: str = ""
    """and the same in words."""

    def fields(self) -> dict[str, Any]:
        """For an incident and for an exception."""
        place = {"step": self.step, "optimizer": self.optimizer, "epoch": self.epoch, "batch": self.batch}
        losses = {rank: self.losses[rank] for rank in self.ranks}
        return place | {"ranks": self.ranks, "losses": losses, "modules": self.modules} | self.findings

    def __str__(self) -> str:
        place = f"batch {self.batch}" + ("" if self.epoch is None else f" of epoch {self.epoch}")
        if self.ranks and len(self.losses) > 1:
            place += f", on {names.of_ranks(self.ranks)}"
        return f"It came with {place}. {self.conclusion}".rstrip()
