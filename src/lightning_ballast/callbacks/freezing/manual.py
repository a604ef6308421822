"""Follows the calls of `thaw` and `freeze`, on all ranks or on none."""

import hashlib
from collections import Counter
from typing import NoReturn

from torch import Tensor

from lightning_ballast import names
from lightning_ballast.callbacks.freezing.memory import Memory
from lightning_ballast.callbacks.freezing.plan import FreezePlan
from lightning_ballast.core import Step
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.agreement import Agreement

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
