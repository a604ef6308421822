"""Decides, for all ranks together, when a monitored value has stopped improving."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_ballast import log, names
from lightning_ballast.callbacks.freezing.memory import Memory
from lightning_ballast.callbacks.freezing.parts import Part
from lightning_ballast.core import Run, Validations
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import ThawOnPlateau

_WAY_OUT = "set `monitor=None` and call `freezer.observe(value)` on all ranks."


class PlateauWatch:
    def __init__(self, run: Run, rule: ThawOnPlateau, parts: Sequence[Part], memory: Memory) -> None:
        self._host, self._rule, self._parts, self._memory = run.host, rule, parts, memory
        self._validations = run.find(Validations)
        if rule.monitor is None:
            return
        if self._validations is None:
            raise UnsupportedError(f"`lb.Loop` has no validation that could log {rule.monitor!r}. So {_WAY_OUT}")
        run.cleanup.enter_context(self._validations.followed_by(self._read, _WAY_OUT))
        if (least := min(self._validations.patience_of_early_stopping(rule.monitor), default=None)) is None:
            return
        if least < rule.patience:
            log.warning(
                f"EarlyStopping has a patience of {least} for {rule.monitor!r}, and LayerFreezer one of "
                f"{rule.patience}, so the run may stop before anything thaws. Give EarlyStopping at least as much."
            )

    def observe(self, value: Any) -> None:
        """Call it on all ranks. One that has no value gives None."""
        if self._is_due():
            self._judge(value, "`observe` was given None on all ranks. Give it the value of the metric.")

    def _read(self, metrics: Mapping[str, Any]) -> None:
        if self._is_due():
            known = names.listed(map(repr, metrics), 10) or "none"
            self._judge(
                metrics.get(str(self._rule.monitor)),
                f"ThawOnPlateau monitors {self._rule.monitor!r}, which has not been logged by the end of a validation. "
                f"The metrics are {known}. Monitor one of them, or {_WAY_OUT}",
            )
        if self._validations is not None and self._has_parts_left():
            self._validations.hold_early_stopping(self._rule.monitor, self._memory.plateaus.checks_since_best)

    def _has_parts_left(self) -> bool:
        return self._memory.plateaus.count < len(self._parts)

    def _is_due(self) -> bool:
        """The same weights count once, though a resume may validate them again."""
        return self._has_parts_left() and self._host.step != self._memory.checked_at

    def _judge(self, own: Any, complaint: str) -> None:
        group, memory, before = self._host.group, self._memory, self._memory.plateaus
        with group.failing_together():
            number = None if own is None else _as_number(own)
        if not (values := [value for value in group.gather_objects(number) if value is not None]):
            raise ConfigurationError(complaint)
        # A value that all ranks share must stay as it is, however many they are.
        mean = values[0] if len(set(values)) == 1 else sum(values) / len(values)
        memory.plateaus, memory.checked_at = self._rule.after(before, mean), self._host.step
        if memory.plateaus.count == before.count:
            return
        best = "" if before.best is None else f" on {before.best:.6g}"
        log.info(
            f"Step {self._host.step}: {self._rule.monitor or 'the observed value'} has not improved{best} within "
            f"a patience of {self._rule.patience}, so {self._parts[before.count].label} thaws."
        )
        if self._validations is not None:
            self._validations.renew_patience()


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigurationError(f"A plateau is judged by one number; got {value!r}. Reduce it first.") from None
