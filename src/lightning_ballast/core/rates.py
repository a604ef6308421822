"""Tells the user when a resume ignores a learning rate that they have changed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.core.feature import Run
from lightning_ballast.core.notes import Rates, RunNotes
from lightning_ballast.core.phases import Batch, Phases


def notice_new_rates(run: Run, saved: RunNotes, *, moves_without_a_trace: bool, where: str) -> None:
    """Arranges a warning if a rate has changed. Call it when the optimizers are loaded, before the run starts.

    Schedulers move a rate, so this compares what the two runs were configured with. Without notes, the loaded rate
    stands in for that, unless something `moves_without_a_trace`. `where` names the place to set a rate by hand.
    """
    own, earlier = run.notes.configured_rates, saved.configured_rates
    if not own or (not earlier and moves_without_a_trace):
        return
    changes = []
    for number, (optimizer, rates) in enumerate(zip(run.host.optimizers, own[-1], strict=False)):
        for index, (group, rate) in enumerate(zip(optimizer.param_groups, rates, strict=False)):
            base, known = _base_rate(group), _rates_at(earlier, number, index)
            is_familiar = _any_close([rate], [base]) or _any_close(_rates_at(own, number, index), known)
            if rate is not None and base is not None and not is_familiar:
                changes.append(_Change(optimizer, index, rate, base, _one_number(group.get("lr"))))
    if not changes:
        run.notes.configured_rates = [*(rates for rates in earlier if rates not in own), *own]
        return
    run.notes.configured_rates = earlier or own  # The next resume then warns too, unless the new rate is taken up.
    run.phases_of_the_host.append(_IgnoredRates(run.notes, own, changes, where))


def base_rates(optimizers: Sequence[Optimizer]) -> Rates:
    """The rate that each parameter group starts from, whatever a scheduler has made of it."""
    return [[_base_rate(group) for group in optimizer.param_groups] for optimizer in optimizers]


@dataclass(frozen=True)
class _Change:
    optimizer: Optimizer
    index: int
    configured: float
    loaded_base: float
    loaded_rate: float | None

    @property
    def group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.index]


class _IgnoredRates(Phases):
    """Gives the warning. It waits for the first step, since a rate that the user's code sets by then is not ignored."""

    def __init__(self, notes: RunNotes, configured: list[Rates], changes: list[_Change], where: str) -> None:
        self._notes, self._configured, self._changes, self._where = notes, configured, changes, where
        self._has_run_a_backward = self._has_decided = False

    @override
    def before_backward(self, loss: Tensor) -> None:
        if not self._has_run_a_backward:  # No scheduler has stepped yet.
            self._has_run_a_backward = True
            self._changes = [each for each in self._changes if _one_number(each.group.get("lr")) == each.loaded_rate]

    @override
    def end_batch(self, batch: Batch) -> None:
        if self._has_decided or batch.accumulates:
            return
        self._has_decided = True
        if not (ignored := [each for each in self._changes if _base_rate(each.group) == each.loaded_base]):
            self._notes.configured_rates = self._configured
            return
        first = ignored[0]
        others = f", and likewise in {len(ignored) - 1} more" if len(ignored) > 1 else ""
        log.warning(
            f"The learning rate is now configured as {first.configured:g}, but a resume restores the checkpoint's. The "
            f"run goes on with {first.loaded_base:g} in parameter group {first.index}{others}. To use the new rate, "
            f"set each group's 'lr' {self._where}, and your scheduler's `base_lrs` if it has them."
        )


def _base_rate(group: Mapping[str, Any]) -> float | None:
    """One group's. torch's schedulers note in it which rate they start from, and the cyclic ones their peak."""
    rate = next((group[key] for key in ("max_lr", "initial_lr", "lr") if group.get(key) is not None), None)
    return _one_number(rate)


def _one_number(rate: Any) -> float | None:
    """The rate as a float, or None if the optimizer takes a function for it, or one rate for each element."""
    return float(rate) if isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.numel() == 1) else None


def _rates_at(sets: Sequence[Rates], number: int, index: int) -> list[float | None]:
    return [rates[number][index] for rates in sets if number < len(rates) and index < len(rates[number])]


def _any_close(some: Sequence[float | None], others: Sequence[float | None]) -> bool:
    """Whether two of the rates agree up to float32, to which a rate that is a tensor has been rounded."""
    return any(a is not None and b is not None and math.isclose(a, b, rel_tol=1e-6) for a in some for b in others)
