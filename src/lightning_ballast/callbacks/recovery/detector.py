"""Judges the steps of one optimizer by its recent losses and norms."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Self

from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Readings, Verdict
from lightning_ballast.rules.spikes import Outliers, Series

_PASSED_KEPT = 8
_SETTLING_STEPS = 16
"""A heavy step that is part of the run jolts the weights. For this long after it, only a severe outlier counts."""


@dataclass(frozen=True)
class History:
    """The recent losses and norms, which a rollback rewinds."""

    losses: Series = field(default_factory=Series)
    norms: Series = field(default_factory=Series)
    frozen: int = 0
    """A checksum of the names that were frozen while `norms` were measured."""


@dataclass(frozen=True)
class _Excess:
    """A loss or a norm that is above its limit."""

    quantity: str
    """The name of its field in `Readings`."""
    value: float
    limit: float
    series: Series
    severe_above: float

    @property
    def is_severe(self) -> bool:
        return self.value > self.severe_above

    def __str__(self) -> str:
        what = "loss" if self.quantity == "loss" else "gradient norm"
        return f"the {what} is {self.value:.4g}, where recent steps allow {self.limit:.4g}"


@dataclass
class Detector:
    """Tells one optimizer's spikes from its healthy steps.

    An outlier is skipped. Only when the next batches are bad too, on the same weights, are the weights at fault.
    """

    history: History = field(default_factory=History)
    streak: list[Readings] = field(default_factory=list)
    """The outliers since the last applied step, or since the first rollback after it."""
    restored: bool = False
    """Whether there has been a rollback since the last applied step."""
    non_finite_in_a_row: int = 0
    passed: tuple[tuple[int, Readings], ...] = ()
    """The latest outliers that came after a healthy step and led to no rollback, each with its step."""
    settles_until: int = -1
    trusts_regular_steps: bool = True
    """It ends with a rollback soon after one was applied."""
    _within_limits: Readings | None = field(default=None, compare=False)
    """The latest readings that had no excess, which `commit` need not test again."""

    def judge(self, readings: Readings, step: int, rule: Outliers, patience: int, frozen: int) -> tuple[Verdict, str]:
        """Returns the verdict, and what is too high in words. APPLY comes with words when a new level is accepted."""
        if frozen != self.history.frozen:  # Norms over other parameters say nothing of these.
            self.history = replace(self.history, norms=Series(), frozen=frozen)
        if not (excesses := self._excesses(readings, rule)):
            self._within_limits = readings
            return Verdict.APPLY, ""
        cause, is_severe = str(excesses[0]), any(excess.is_severe for excess in excesses)
        if step <= self.settles_until and not is_severe:
            return Verdict.APPLY, ""
        if step <= self.settles_until and len(self.streak) >= patience:
            self.trusts_regular_steps = False
        if not self.streak and not self.restored:
            is_regular = self.trusts_regular_steps and all(self._is_regular(excess, step, rule) for excess in excesses)
            self.passed = (*self.passed, (step, readings))[-_PASSED_KEPT:]
            if is_regular:
                self.note_heavy_step(step)
                return Verdict.APPLY, ""
        if not self.restored or is_severe:
            return self.skip_or_roll_back(readings, patience), cause
        self.streak.append(readings)
        if len(self.streak) < rule.shift_steps:
            return Verdict.ROLL_BACK, cause
        losses = self.history.losses.shifted([each.loss for each in self.streak if each.loss is not None])
        norms = self.history.norms.shifted([each.norm for each in self.streak if each.finite])
        self.history, self.streak = replace(self.history, losses=losses, norms=norms), []
        return Verdict.APPLY, cause

    def note_heavy_step(self, step: int) -> None:
        self.settles_until = step + _SETTLING_STEPS

    def skip_or_roll_back(self, readings: Readings, patience: int) -> Verdict:
        if self.restored or len(self.streak) >= patience:
            return self.demand_rollback()
        self.streak.append(readings)
        return Verdict.SKIP

    def demand_rollback(self) -> Verdict:
        self.streak, self.restored, self.passed, self.settles_until = [], True, (), -1
        return Verdict.ROLL_BACK

    def commit(self, readings: Readings, rule: Outliers | None) -> None:
        """Adds an applied step to the history.

        Mild outliers that passed by themselves were hard batches. Recording them widens the limit for the next.
        """
        recorded = [readings] if self.restored else [*self.streak, readings]
        self.streak, self.restored = [], False
        if rule is None:
            return
        for each in recorded:
            # A step with no gradient, as from a masked batch, would make a spike of the first real one.
            is_mild = each is self._within_limits or not any(excess.is_severe for excess in self._excesses(each, rule))
            if each.norm != 0 and is_mild:
                history = self.history
                losses, norms = history.losses.extended(rule, each.loss), history.norms.extended(rule, each.norm)
                self.history = History(losses, norms, history.frozen)

    def save(self) -> dict[str, Any]:
        losses, norms = self.history.losses, self.history.norms
        return {
            "losses": list(losses.values),
            "peak_loss": losses.peak,
            "norms": list(norms.values),
            "peak_norm": norms.peak,
            "frozen": self.history.frozen,
            "streak": [{"loss": each.loss, "norm": each.norm} for each in self.streak],
            "passed": [{"step": step, "loss": each.loss, "norm": each.norm} for step, each in self.passed],
            "settles_until": self.settles_until,
            "trusts_regular_steps": self.trusts_regular_steps,
            "restored": self.restored,
            "non_finite_in_a_row": self.non_finite_in_a_row,
        }

    @classmethod
    def load(cls, state: Any, owner: str) -> Self:
        check_fields(state, owner, losses=list, norms=list, streak=list, peak_loss=float, peak_norm=float)
        check_fields(state, owner, frozen=int, restored=bool, non_finite_in_a_row=int)
        state = {"passed": [], "settles_until": -1, "trusts_regular_steps": True, **state}  # Format 1 lacks these.
        check_fields(state, owner, passed=list, settles_until=int, trusts_regular_steps=bool)
        for each in (*state["streak"], *state["passed"]):
            check_fields(each, owner, loss=float | None, norm=float)
        for each in state["passed"]:
            check_fields(each, owner, step=int)
        losses = Series(tuple(state["losses"]), state["peak_loss"])
        norms = Series(tuple(state["norms"]), state["peak_norm"])
        streak = [Readings(each["loss"], each["norm"]) for each in state["streak"]]
        passed = tuple((each["step"], Readings(each["loss"], each["norm"])) for each in state["passed"])
        history = History(losses, norms, state["frozen"])
        return cls(
            history,
            streak,
            state["restored"],
            state["non_finite_in_a_row"],
            passed,
            state["settles_until"],
            state["trusts_regular_steps"],
        )

    def _excesses(self, readings: Readings, rule: Outliers) -> list[_Excess]:
        found = []
        for quantity, value, series, min_spread in (
            ("loss", readings.loss, self.history.losses, rule.min_loss_spread),
            ("norm", readings.norm, self.history.norms, rule.min_norm_spread),
        ):
            if value is not None and (limit := series.limit(rule, min_spread)) < value < math.inf:
                found.append(_Excess(quantity, value, limit, series, rule.severe_ratio * series.peak))
        return found

    def _is_regular(self, excess: _Excess, step: int, rule: Outliers) -> bool:
        """Whether two like it have passed, lately or at this very interval, as a penalty on every k-th step does."""
        if self.passed and self.passed[-1][0] >= step - 1:  # Two in a row may be the start of a divergence.
            return False
        mean = statistics.fmean(excess.series.values)
        if sum(2 * (value - mean) >= excess.value - mean for value in excess.series.values) >= 2:
            return True
        # Severe ones are not in the series, and rare ones have left it.
        earlier = [getattr(each, excess.quantity) or 0 for _, each in self.passed]
        if sum(4 * (value - mean) >= excess.value - mean for value in earlier) < 2:
            return False
        before_last, last = (at for at, _ in self.passed[-2:])
        interval = step - last
        recurs = step - before_last <= rule.window or interval == last - before_last
        # Such a penalty is k times as heavy. A bad label that comes back in each epoch is far heavier than that.
        return recurs and excess.value / interval <= rule.severe_ratio * abs(mean)
