"""Judges the steps of one optimizer by its recent losses and norms."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from typing_extensions import Self

from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Readings, Verdict
from lightning_ballast.rules.spikes import HEADROOM, Baseline, Outliers, Series, severity

_MOST_SPARE_SKIPS = 3.0
_STEPS_FOR_A_SKIP = 200


@dataclass(frozen=True)
class History:
    """The recent losses and norms, which a rollback rewinds."""

    losses: Series = field(default_factory=Series)
    norms: Series = field(default_factory=Series)
    frozen: int = 0
    """A checksum of the names that were frozen while `norms` were measured."""
    spare_skips: float = _MOST_SPARE_SKIPS
    """They grow back slowly. Extreme batches that come faster are part of the data."""


@dataclass
class Detector:
    """The statistics of one optimizer. They skip an extreme step, and of the weights they only raise a suspicion."""

    history: History = field(default_factory=History)
    baseline: Baseline | None = None
    cleared: float | None = None
    """The weights have lately been found sound at this loss, so a suspicion needs a margin above it."""
    suspects: int = 0
    """The steps in a row whose loss has raised a suspicion."""
    skipped_in_a_row: int = 0
    last_skip: int = 0
    last_gap: int = 0
    """The steps between the last two that were skipped as extreme."""
    non_finite_in_a_row: int = 0
    restored: bool = False
    """Whether there has been a rollback since the last applied step."""
    rate: float = 0.0
    """The learning rate at the latest snapshot."""
    top_rate: float = 0.0
    """The highest learning rate at which the loss has been high since the restore point."""

    def note_frozen(self, frozen: int) -> None:
        """Starts the norms afresh after a freeze or a thaw, since those over other parameters say nothing."""
        if frozen != self.history.frozen:
            self.history = replace(self.history, norms=Series(), frozen=frozen)

    def warm_baseline(self, rule: Outliers) -> Baseline | None:
        """The baseline, once there are enough steps to judge by."""
        return self.baseline if len(self.history.losses.values) >= rule.warmup_steps else None

    def is_high(self, loss: float, by: float) -> bool:
        """Whether a loss is that much above the restore point's, and above what has been put down to the data."""
        return self.baseline is not None and loss > max(self.baseline.level, severity(self.cleared)) + by

    def has_risen(self, rule: Outliers) -> bool:
        """Whether the loss's level is above the restore point's by more than the noise."""
        baseline = self.warm_baseline(rule)
        return baseline is not None and self.history.losses.level > baseline.level + baseline.spread

    def keeps_rising(self, rule: Outliers) -> bool:
        """Whether it is above the window's too."""
        return (
            self.baseline is not None and self.has_risen(rule) and self.history.losses.is_rising(self.baseline.spread)
        )

    def rebase(self, rule: Outliers, largest_weight: float, *, may_rise: bool) -> None:
        """Makes the present the baseline. Unless its level `may_rise`, small rises add up until they are examined."""
        losses = self.history.losses
        if losses.top is not None:
            level = losses.level if may_rise or self.baseline is None else min(losses.level, self.baseline.level)
            self.baseline = Baseline.of(losses, rule, level, self.rate, largest_weight)
            self.top_rate = 0.0

    def screen(self, readings: Readings, step: int, rule: Outliers, patience: int) -> tuple[Verdict, str]:
        """Skips an extreme step, and says in words what is too high. APPLY with words accepts a new level."""
        history, ratio = self.history, rule.severe_ratio
        for what, value, series, times, min_spread in (
            ("loss", readings.loss, history.losses, ratio, rule.min_loss_spread),
            ("gradient norm", readings.norm, history.norms, ratio**2, rule.min_norm_spread),
        ):
            if value is None or not times * series.peak < value < math.inf or value <= series.limit(rule, min_spread):
                continue
            cause = f"the {what} is {value:.4g}, where the run has had at most about {series.peak:.4g}"
            may_be_skipped = (
                history.spare_skips >= 1 and not self._is_on_the_beat(step)
            ) or value > ratio**3 * series.peak
            if 0 < self.skipped_in_a_row < patience or (may_be_skipped and self.skipped_in_a_row < rule.shift_steps):
                self.history = replace(history, spare_skips=max(history.spare_skips - 1, 0.0))
                self.skipped_in_a_row += 1
                self.last_skip, self.last_gap = step, step - self.last_skip
                return Verdict.SKIP, cause
            self.history = _accepting(history, readings, ratio)
            return Verdict.APPLY, cause
        return Verdict.APPLY, ""

    def skip_or_roll_back(self, patience: int) -> Verdict:
        """The verdict on a step that is not finite."""
        if self.restored or self.skipped_in_a_row >= patience:
            return Verdict.ROLL_BACK
        self.skipped_in_a_row += 1
        return Verdict.SKIP

    def note_rollback(self) -> None:
        self.cleared, self.suspects, self.skipped_in_a_row, self.restored = None, 0, 0, True
        self.top_rate = 0.0

    def commit(self, readings: Readings, rule: Outliers | None) -> None:
        """Adds an applied step to the history."""
        self.skipped_in_a_row, self.restored = 0, False
        # A step with no gradient, as from a masked batch, would make a spike of the first real one.
        if rule is not None and readings.norm != 0:
            history = self.history
            losses, norms = history.losses.extended(rule, readings.loss), history.norms.extended(rule, readings.norm)
            spare_skips = min(history.spare_skips + 1 / _STEPS_FOR_A_SKIP, _MOST_SPARE_SKIPS)
            self.history = History(losses, norms, history.frozen, spare_skips)
            if self.cleared is not None:  # Batches that were skipped, or are long past, must not hide later damage.
                self.cleared = min(self.cleared, max(losses.values, default=self.cleared))

    def _is_on_the_beat(self, step: int) -> bool:
        """Whether an extreme step repeats the last interval, as a penalty on every k-th step does."""
        return self.last_skip > self.last_gap > 1 and step == self.last_skip + self.last_gap

    def save(self) -> dict[str, Any]:
        history = self.history
        return {
            "losses": list(history.losses.values),
            "peak_loss": history.losses.peak,
            "top_loss": history.losses.top,
            "norms": list(history.norms.values),
            "peak_norm": history.norms.peak,
            "top_norm": history.norms.top,
            "frozen": history.frozen,
            "spare_skips": history.spare_skips,
            "baseline": self.baseline and asdict(self.baseline),
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        }

    @classmethod
    def load(cls, state: Any, owner: str) -> Self:
        check_fields(state, owner, losses=list, norms=list, peak_loss=float, peak_norm=float)
        check_fields(state, owner, frozen=int, restored=bool, non_finite_in_a_row=int)
        state = cls().save() | dict(state)  # The releases saved only the fields above.
        check_fields(state, owner, top_loss=float | None, top_norm=float | None, spare_skips=float, **_PLAIN_FIELDS)
        losses = Series(tuple(state["losses"]), state["peak_loss"], state["top_loss"])
        norms = Series(tuple(state["norms"]), state["peak_norm"], state["top_norm"])
        if (baseline := state["baseline"]) is not None:
            names = [each.name for each in fields(Baseline)]
            check_fields(baseline, owner, **dict.fromkeys(names, float))
            baseline = Baseline(*(baseline[name] for name in names))
        history = History(losses, norms, state["frozen"], state["spare_skips"])
        return cls(history, baseline, **{name: state[name] for name in _PLAIN_FIELDS})


_PLAIN_FIELDS: dict[str, Any] = {
    "cleared": float | None,
    "suspects": int,
    "skipped_in_a_row": int,
    "last_skip": int,
    "last_gap": int,
    "non_finite_in_a_row": int,
    "restored": bool,
    "rate": float,
    "top_rate": float,
}


def _accepting(history: History, readings: Readings, ratio: float) -> History:
    """Raises the peaks so far that a step like this one is no longer extreme."""

    def raised(series: Series, value: float | None, times: float) -> Series:
        is_finite = value is not None and value < math.inf
        return replace(series, peak=max(series.peak, HEADROOM * (value or 0) / times)) if is_finite else series

    return replace(
        history,
        losses=raised(history.losses, readings.loss, ratio),
        norms=raised(history.norms, readings.norm, ratio**2),
    )
