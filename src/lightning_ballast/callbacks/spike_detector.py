"""The recent losses and norms of one optimizer, and what they say of a step."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.rules.spikes import Outliers, Series
from lightning_ballast.step import Readings


@dataclass(frozen=True)
class History:
    losses: Series = ()
    norms: Series = ()
    frozen: int = 0
    """A checksum of the names that were frozen while `norms` were measured."""

    def save(self) -> dict[str, Any]:
        return {"losses": list(self.losses), "norms": list(self.norms), "frozen": self.frozen}

    @classmethod
    def load(cls, state: Any, owner: str) -> Self:
        check_fields(state, owner, losses=list, norms=list, frozen=int)
        return cls(tuple(state["losses"]), tuple(state["norms"]), state["frozen"])

    def under(self, frozen: int) -> Self:
        """Norms over other parameters say nothing of these."""
        return self if frozen == self.frozen else replace(self, norms=(), frozen=frozen)

    def outlier(self, rule: Outliers, readings: Readings) -> str | None:
        """What is too high, in words."""
        for what, value, limit in (
            ("loss", readings.loss, rule.limit(self.losses, rule.min_loss_spread)),
            ("gradient norm", readings.norm, rule.limit(self.norms, rule.min_norm_spread)),
        ):
            if value is not None and limit < value < math.inf:
                return f"the {what} is {value:.4g}, where recent steps allow {limit:.4g}"
        return None

    def extended(self, rule: Outliers, readings: Readings) -> Self:
        return replace(
            self, losses=rule.extended(self.losses, readings.loss), norms=rule.extended(self.norms, readings.norm)
        )

    def shifted(self, rule: Outliers, recent: list[Readings]) -> Self | None:
        losses = rule.shifted(self.losses, [each.loss for each in recent if each.loss is not None])
        norms = rule.shifted(self.norms, [each.norm for each in recent if each.finite])
        return None if losses is None or norms is None else replace(self, losses=losses, norms=norms)
