"""The thawing that depends on what a run has done: by hand, on a plateau, and the warm-up after a thaw."""

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from lightning_ballast import log, names
from lightning_ballast.callbacks.freezing.parts import Part
from lightning_ballast.callbacks.freezing.plan import FreezePlan
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Run, Step, Validations
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import ThawOnPlateau
from lightning_ballast.rules.freezing import Plateaus
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.store import Agreement

_Call = tuple[str, bool]
"""A name that was given to `freeze` or `thaw`, and whether it is to be frozen."""
_KEY = "ballast/ranks_that_freeze_alone"
_OBSERVE_BY_HAND = "set `monitor=None` and call `freezer.observe(value)` on all ranks."
_WAY_OUT = "Give each part groups of its own, as `lb.layerwise_groups` does, or remove `warmup_steps`."


@dataclass
class FreezerState:
    """What a freezer remembers of a run. A checkpoint holds all of it."""

    frozen: list[str] = field(default_factory=list)
    thaws: int = 0
    calls: dict[str, bool] = field(default_factory=dict)
    """The latest call for each name, oldest first."""
    new_calls: list[_Call] = field(default_factory=list)
    """Those that wait for the next step."""
    plateaus: Plateaus = field(default_factory=Plateaus)
    checked_at: int = 0
    """The step at which the monitored value was last read."""
    warming: dict[str, int] = field(default_factory=dict)
    """The steps that each parameter has taken since it was last frozen, until its warm-up is over."""

    def take_new_calls(self) -> None:
        self.calls, self.new_calls = self._all_calls(), []

    def save(self) -> dict[str, Any]:
        return {
            "frozen": list(self.frozen),
            "thaws": self.thaws,
            "calls": self._all_calls(),
            "plateaus": asdict(self.plateaus),
            "checked_at": self.checked_at,
            "warming": dict(self.warming),
        }

    @classmethod
    def load(cls, state: dict[str, Any], owner: str) -> "FreezerState":
        check_fields(state, owner, frozen=list, thaws=int)
        state = cls().save() | state  # Earlier releases saved only those two.
        check_fields(state, owner, calls=dict, plateaus=dict, checked_at=int, warming=dict)
        check_fields(saved := state["plateaus"], owner, count=int, best=float | None, checks_since_best=int)
        return cls(
            list(state["frozen"]),
            state["thaws"],
            dict(state["calls"]),
            plateaus=Plateaus(saved["count"], saved["best"], saved["checks_since_best"]),
            checked_at=state["checked_at"],
            warming=dict(state["warming"]),
        )

    def _all_calls(self) -> dict[str, bool]:
        calls = dict(self.calls)
        for name, frozen in self.new_calls:
            calls.pop(name, None)
            calls[name] = frozen
        return calls


class ManualWindows:
    """Follows the calls of `thaw` and `freeze`, on all ranks or on none.

    A change takes collectives, which would hang a rank that made it alone. So a rank whose wish the others do not share
    runs the step unchanged, and tells them in the step's all-reduce.
    """

    def __init__(self, plan: FreezePlan, group: Group, state: FreezerState) -> None:
        self._plan, self._group, self._state, self._agreement = plan, group, state, Agreement(group)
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
        state, self._is_alone = self._state, False
        if state.new_calls or not self._has_begun:
            state.take_new_calls()
            self._wish = self._frozen_after(state.calls)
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
        """Checks the calls from before the run. A wrong one is dropped, or it would stop each later run too."""
        for call in list(self._state.new_calls):
            try:
                self.check(call[0])
            except ConfigurationError:
                self._state.new_calls.remove(call)
                raise

    def _frozen_after(self, calls: dict[str, bool]) -> frozenset[str]:
        """Returns what is frozen after these calls.

        A name from the schedule switches its own window alone, so an overlapping one still holds.
        """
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


class PlateauWatch:
    """Decides, for all ranks together, when a monitored value has stopped improving."""

    def __init__(self, run: Run, rule: ThawOnPlateau, parts: Sequence[Part], state: FreezerState) -> None:
        self._host, self._rule, self._parts, self._state = run.host, rule, parts, state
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
        """Judges a value of the user's. Call it on all ranks. One that has no value gives None."""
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
            self._validations.hold_early_stopping(self._rule.monitor, self._state.plateaus.checks_since_best)

    def _has_parts_left(self) -> bool:
        return self._state.plateaus.count < len(self._parts)

    def _is_due(self) -> bool:
        """Whether a value counts now. The same weights count once, though a resume may validate them again."""
        return self._has_parts_left() and self._host.step != self._state.checked_at

    def _judge(self, own: Any, complaint: str) -> None:
        group, state, before = self._host.group, self._state, self._state.plateaus
        with group.failing_together():
            number = None if own is None else _as_number(own)
        if not (values := [value for value in group.gather_objects(number) if value is not None]):
            raise ConfigurationError(complaint)
        # A value that all ranks share must stay as it is, however many they are.
        mean = values[0] if len(set(values)) == 1 else sum(values) / len(values)
        state.plateaus, state.checked_at = self._rule.after(before, mean), self._host.step
        if state.plateaus.count == before.count:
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


class Warmup:
    """Raises the learning rate of what has just thawed, from near zero to that of its group."""

    def __init__(self, run: Run, steps: int, state: FreezerState) -> None:
        self._run, self._steps, self._state = run, steps, state
        self._thawed: set[str] = set()
        """The parameters that are warming up."""
        self._has_warned = False

    def check_groups(self, thaws: Mapping[str, Sequence[Hashable]]) -> None:
        """Refuses a group whose parameters do not thaw together, since an optimizer has one rate for it."""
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
        """Notes what is warming up. Call it when what is frozen has changed, or the freezer's state has."""
        frozen, warming = self._run.flags.switched_off.keys(), self._state.warming
        warming.update(dict.fromkeys(sorted(frozen - self._run.adapter.updates.constant), 0))
        self._thawed = warming.keys() - frozen

    def before_update(self, step: Step) -> None:
        for group, held in step.adapter.named_groups(step.optimizer) if self._thawed else ():
            if warming := self._thawed.intersection(held):
                self._warn_of_others(held, warming)
                taken = min(self._state.warming[name] for name in warming)
                step.scale_rate(min(1, (taken + 1) / self._steps), group)

    def after_update(self, step: Step) -> None:
        warming = self._state.warming
        for name in self._thawed & step.names if step.applied else ():
            warming[name] += 1
            if warming[name] >= self._steps:
                del warming[name]
                self._thawed.remove(name)

    def _warn_of_others(self, held: Collection[str], warming: Collection[str]) -> None:
        """Warns of parameters that warm up only because they share the group.

        Only the thaw of less than a manual window's name brings this about, and that is not known at the start.
        """
        weights = self._run.adapter.weights
        others = [name for name in held if name not in warming and name in weights and weights[name].trainable]
        if others and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{names.listed(others, 3)} share a parameter group with {min(warming)}, so their rate warms up again "
                f"with its. {_WAY_OUT}"
            )
