"""Judges the steps of one optimizer by its recent losses and norms."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Self

from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Readings, Verdict
from lightning_ballast.rules.spikes import Outliers, Series


@dataclass(frozen=True)
class History:
    """What a rollback rewinds."""

    losses: Series = field(default_factory=Series)
    norms: Series = field(default_factory=Series)
    frozen: int = 0
    """A checksum of the names that were frozen while `norms` were measured."""


@dataclass
class Detector:
    history: History = field(default_factory=History)
    streak: list[Readings] = field(default_factory=list)
    """The outliers since the last applied step, or since the first rollback after it."""
    restored: bool = False
    """Whether there has been a rollback since the last applied step."""
    non_finite_in_a_row: int = 0

    def judge(self, readings: Readings, rule: Outliers, patience: int, frozen: int) -> tuple[Verdict, str]:
        """With what is too high, in words. APPLY comes with words when a new level is accepted."""
        if frozen != self.history.frozen:  # norms over other parameters say nothing of these
            self.history = replace(self.history, norms=Series(), frozen=frozen)
        cause, severe = self._outlier(readings, rule)
        if not cause:
            return Verdict.APPLY, ""
        if severe or (not self.restored and len(self.streak) >= patience):
            return self.demand_rollback(), cause
        self.streak.append(readings)
        if not self.restored:
            return Verdict.SKIP, cause
        if len(self.streak) < rule.shift_steps:
            return Verdict.ROLL_BACK, cause
        losses = self.history.losses.shifted([each.loss for each in self.streak if each.loss is not None])
        norms = self.history.norms.shifted([each.norm for each in self.streak if each.finite])
        self.history, self.streak = replace(self.history, losses=losses, norms=norms), []
        return Verdict.APPLY, cause

    def demand_rollback(self) -> Verdict:
        self.streak, self.restored = [], True
        return Verdict.ROLL_BACK

    def commit(self, readings: Readings, rule: Outliers | None) -> None:
        """Outliers that passed by themselves were hard batches. Recording them widens the limit for the next."""
        recorded = [readings] if self.restored else [*self.streak, readings]
        self.streak, self.restored = [], False
        if rule is None:
            return
        for each in recorded:
            losses, norms = self.history.losses.extended(rule, each.loss), self.history.norms.extended(rule, each.norm)
            self.history = History(losses, norms, self.history.frozen)

    def save(self) -> dict[str, Any]:
        losses, norms = self.history.losses, self.history.norms
        return {
            "losses": list(losses.values),
            "peak_loss": losses.peak,
            "norms": list(norms.values),
            "peak_norm": norms.peak,
            "frozen": self.history.frozen,
            "streak": [{"loss": each.loss, "norm": each.norm} for each in self.streak],
            "restored": self.restored,
            "non_finite_in_a_row": self.non_finite_in_a_row,
        }

    @classmethod
    def load(cls, state: Any, owner: str) -> Self:
        check_fields(state, owner, losses=list, norms=list, streak=list, peak_loss=float, peak_norm=float)
        check_fields(state, owner, frozen=int, restored=bool, non_finite_in_a_row=int)
        for each in state["streak"]:
            check_fields(each, owner, loss=float | None, norm=float)
        losses = Series(tuple(state["losses"]), state["peak_loss"])
        norms = Series(tuple(state["norms"]), state["peak_norm"])
        streak = [Readings(each["loss"], each["norm"]) for each in state["streak"]]
        return cls(History(losses, norms, state["frozen"]), streak, state["restored"], state["non_finite_in_a_row"])

    def _outlier(self, readings: Readings, rule: Outliers) -> tuple[str, bool]:
        cause, severe = "", False
        for what, value, series, min_spread in (
            ("loss", readings.loss, self.history.losses, rule.min_loss_spread),
            ("gradient norm", readings.norm, self.history.norms, rule.min_norm_spread),
        ):
            if value is not None and (limit := series.limit(rule, min_spread)) < value < math.inf:
                cause = cause or f"the {what} is {value:.4g}, where recent steps allow {limit:.4g}"
                severe |= value > rule.severe_ratio * series.peak
        return cause, severe
