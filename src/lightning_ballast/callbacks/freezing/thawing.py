"""Follows the calls of `thaw` and `freeze`, on all ranks or on none."""

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from lightning_ballast import log, names
from lightning_ballast.callbacks.freezing.plan import FreezePlan, Part
from lightning_ballast.callbacks.freezing.state import Memory
from lightning_ballast.core import Run, Step, Validations
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import ThawOnPlateau
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.store import Agreement

_KEY = "ballast/ranks_that_freeze_alone"


class ManualWindows:
    """A change takes collectives, which would hang a rank that made it alone.

    So a rank whose wish the others do not share runs the step unchanged, and tells them in the step's all-reduce.
    """

    def __init__(self, plan: FreezePlan, group: Group, memory: Memory) -> None:
        self._plan, self._group, self._memory, self._agreement = plan, group, memory, Agreement(group)
        self._reach = frozenset().union(*plan.manual.values())
        self.frozen = self._wish = self._reach
        self._has_begun = self._is_alone = False
        self._step: Step | None = None
        with group.failing_together():
            self._check_earlier_calls()

    def check(self, name: str) -> None:
        if name in self._plan.manual:
            return
        selected = self._plan.parts.select(name, argument="name")
        if outside := sorted(each for each in selected - self._reach if each in self._plan.parts.weights):
            raise ConfigurationError(
                f"{name!r} cannot be thawed or frozen by hand: the window of {names.listed(outside, 3)} is not "
                f"'manual'. Name one of {names.listed(map(repr, self._plan.manual))} or a part of it, or give "
                f"{name!r} the window 'manual'."
            )

    def begin_step(self) -> None:
        memory, self._is_alone = self._memory, False
        if memory.new_calls or not self._has_begun:
            memory.take_new_calls()
            self._wish = self._frozen_after(memory.calls)
        if not self._has_begun:  # There is no earlier state to fall back on.
            self._has_begun, self.frozen = True, self._wish
            if len(set(self._group.gather_objects(_digest(self._wish)))) > 1:
                self._refuse()
        elif self._wish is self.frozen or self._wish == self.frozen:
            self._agreement.keep()
            self._wish = self.frozen
        elif self._agreement.change(_digest(self._wish)):
            self.frozen = self._wish
        else:
            self._is_alone = True

    def measure(self) -> dict[str, Tensor]:
        return {_KEY: self._group.zero_and_one[self._is_alone]} if self._group.size > 1 else {}

    def after_update(self, step: Step) -> None:
        self._step = step

    def end_batch(self) -> None:
        step, self._step = self._step, None
        if step is not None and self._group.size > 1 and step.numbers[_KEY]:
            self._refuse()

    def _check_earlier_calls(self) -> None:
        """There was no model to check them against. A wrong one is dropped, or it would stop each later run too."""
        for call in list(self._memory.new_calls):
            try:
                self.check(call[0])
            except ConfigurationError:
                self._memory.new_calls.remove(call)
                raise

    def _frozen_after(self, calls: dict[str, bool]) -> frozenset[str]:
        """A name from the schedule switches its own window alone, so an overlapping one still holds."""
        manual = self._plan.manual
        held = {pattern: set(selected) for pattern, selected in manual.items()}
        for name, frozen in calls.items():
            selected = manual[name] if name in manual else self._plan.parts.select(name, argument="name")
            for pattern in [name] if name in manual else manual:
                if frozen:
                    held[pattern] |= selected & manual[pattern]
                else:
                    held[pattern] -= selected
        return frozenset().union(*held.values())

    def _refuse(self) -> NoReturn:
        wishes = self._group.gather_objects(self._wish)
        votes = Counter(name for wish in wishes for name in wish)
        disputed = [name for name in (*self._plan.parts.weights, *sorted(votes)) if 0 < votes[name] < len(wishes)]
        ranks = [rank for rank, wish in enumerate(wishes) if disputed[0] not in wish]
        raise ConfigurationError(
            f"The ranks disagree on what is frozen: {disputed[0]} is thawed only on rank "
            f"{names.listed(map(str, ranks))} of {len(wishes)}. Make the same calls of `thaw` and `freeze` on "
            "all ranks before the same step, and decide from values that are reduced over the ranks."
        )


def _digest(frozen: frozenset[str]) -> str:
    return hashlib.sha256(" ".join(sorted(frozen)).encode()).hexdigest()


# MERGED: Decides, for all ranks together, when a monitored value has stopped improving.

_OBSERVE_BY_HAND = "set `monitor=None` and call `freezer.observe(value)` on all ranks."


class PlateauWatch:
    def __init__(self, run: Run, rule: ThawOnPlateau, parts: Sequence[Part], memory: Memory) -> None:
        self._host, self._rule, self._parts, self._memory = run.host, rule, parts, memory
        self._validations = run.find(Validations)
        if rule.monitor is None:
            return
        if self._validations is None:
            raise UnsupportedError(
                f"`lb.Loop` has no validation that could log {rule.monitor!r}. So {_OBSERVE_BY_HAND}"
            )
        run.cleanup.enter_context(self._validations.followed_by(self._read, _OBSERVE_BY_HAND))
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
                f"The metrics are {known}. Monitor one of them, or {_OBSERVE_BY_HAND}",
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


# MERGED: Raises the learning rate of what has just thawed, from near zero to that of its group.

_WAY_OUT = "Give each part groups of its own, as `lb.layerwise_groups` does, or remove `warmup_steps`."


class Warmup:
    """Counts the steps of each parameter since its thaw, and asks for a lower rate for its group until they suffice."""

    def __init__(self, run: Run, steps: int, memory: Memory) -> None:
        self._run, self._steps, self._memory = run, steps, memory
        self._thawed: set[str] = set()
        """The parameters that are warming up."""
        self._has_warned = False

    def check_groups(self, thaws: Mapping[str, Sequence[Hashable]]) -> None:
        """An optimizer has one rate for a group, so all that trains in it must thaw together."""
        adapter = self._run.adapter
        for optimizer in self._run.host.optimizers:
            for group, held in adapter.named_groups(optimizer):
                trained = [name for name in held if name not in adapter.weights or adapter.weights[name].trainable]
                if (first := next((name for name in trained if name in thaws), None)) is None:
                    continue
                if group.get("lr") is None:
                    raise ConfigurationError(
                        f"{type(optimizer).__name__} has no learning rate for {first} that could warm up. Give it one, "
                        "or remove `warmup_steps`."
                    )
                if others := [name for name in trained if thaws.get(name) != thaws[first]]:
                    raise ConfigurationError(
                        f"The rate of {first} cannot warm up: its parameter group also holds "
                        f"{names.listed(others, 3)}, which do not thaw with it. {_WAY_OUT}"
                    )

    def follow_flags(self) -> None:
        """Call it when what is frozen has changed, or the memory has."""
        frozen, warming = self._run.flags.switched_off.keys(), self._memory.warming
        warming.update(dict.fromkeys(sorted(frozen - self._run.adapter.updates.constant), 0))
        self._thawed = warming.keys() - frozen

    def before_update(self, step: Step) -> None:
        for group, held in step.adapter.named_groups(step.optimizer) if self._thawed else ():
            if warming := self._thawed.intersection(held):
                self._warn_of_others(held, warming)
                taken = min(self._memory.warming[name] for name in warming)
                step.scale_rate(min(1, (taken + 1) / self._steps), group)

    def after_update(self, step: Step) -> None:
        warming = self._memory.warming
        for name in self._thawed & step.names if step.applied else ():
            warming[name] += 1
            if warming[name] >= self._steps:
                del warming[name]
                self._thawed.remove(name)

    def _warn_of_others(self, held: Collection[str], warming: Collection[str]) -> None:
        """Only the thaw of less than a manual window's name brings this about, and that is not known at the start."""
        weights = self._run.adapter.weights
        others = [name for name in held if name not in warming and name in weights and weights[name].trainable]
        if others and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{names.listed(others, 3)} share a parameter group with {min(warming)}, so their rate warms up again "
                f"with its. {_WAY_OUT}"
            )
