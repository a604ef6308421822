"""Skips a step in which any rank has a NaN or an infinity."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.recovery.blame import find_fault
from lightning_ballast.checkpoint.state import check_fields, load_counts
from lightning_ballast.core import Batch, Phases, Run, Step, Verdict
from lightning_ballast.core.incidents import report_fault, report_incident
from lightning_ballast.core.phases import Fault
from lightning_ballast.errors import NonFiniteError
from lightning_ballast.rules.spikes import severity

_MOST_ROUTINE_OVERFLOWS = 40
"""In a row. A scale of 2**32 reaches 1 within that many, and a fixed scale never moves."""
_MOST_PARAMETERS_RECORDED = 20


class NonFiniteGuard(SavedCallback):
    """On a NaN or an infinity in any rank's loss or gradients, all ranks skip the step.

    Weights, moments, step counts, averages and buffers then stay as they were. An fp16 overflow that the loss
    scaler can still answer is routine: it is skipped too, but is no failure.

    Args:
        action: "skip" goes on with the next batch, and "raise" stops the run, with the good state in place.
        max_consecutive: All ranks raise `NonFiniteError` when this many steps in a row have failed.

    Raises:
        NonFiniteError: During training, when it gives up. The model then holds its last good state.
    """

    checkpoint_key = "ballast.NonFiniteGuard"
    finds_faults = holds_back_updates = True

    def __init__(self, action: Literal["skip", "raise"] = "skip", max_consecutive: arguments.Count = 10) -> None:
        self.action = arguments.choice("action", action, ("skip", "raise"))
        self.max_consecutive = arguments.whole_number("max_consecutive", max_consecutive, at_least=1)
        self.non_finite_limit = self.max_consecutive if self.action == "skip" else 1
        self._counts: dict[int, _Counts] = {}

    @property
    def num_skipped(self) -> int:
        """The failed steps so far, without routine overflows."""
        return sum(counts.skipped for counts in self._counts.values())

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if self not in run.loaded:
            run.checkpoint_lacks(self, "The counts start from zero.")
            self._counts = {}
        return _Guarding(self, run)

    @override
    def _save(self) -> dict[str, Any]:
        return {"optimizers": {index: asdict(counts) for index, counts in self._counts.items()}}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, optimizers=dict)
        counts = {index: load_counts(_Counts, saved, self.state_key) for index, saved in state["optimizers"].items()}
        self._counts = counts


@dataclass
class _Counts:
    """The steps of one optimizer that were skipped."""

    skipped: int = 0
    skipped_in_a_row: int = 0
    overflows: int = 0
    overflows_in_a_row: int = 0


class _Guarding(Phases):
    """Judges the steps of one run.

    It reports when the batch is over, since a report may raise, and an investigation may add to it.
    """

    judges = True

    def __init__(self, guard: NonFiniteGuard, run: Run) -> None:
        self._guard, self._host, self._run = guard, run.host, run
        self._reports: list[Callable[[], NonFiniteError | None]] = []

    @override
    def judge(self, step: Step) -> Verdict:
        if step.optimizer_index not in self._guard._counts:
            self._guard._counts[step.optimizer_index] = _Counts()
        counts = self._guard._counts[step.optimizer_index]
        if step.readings.finite:
            counts.skipped_in_a_row = counts.overflows_in_a_row = 0
            return Verdict.APPLY
        scale = step.adapter.loss_scale() if step.readings.loss_is_finite else None
        if scale is not None and scale > 1 and counts.overflows_in_a_row < _MOST_ROUTINE_OVERFLOWS:
            counts.overflows += 1
            counts.overflows_in_a_row += 1
            count = sum(each.overflows for each in self._guard._counts.values())
            self._reports.append(partial(self._report_overflow, step.number, scale, count))
        else:
            counts.skipped += 1
            counts.skipped_in_a_row += 1
            fault, count = find_fault(step), self._guard.num_skipped
            self._reports.append(partial(self._report_failure, fault, scale, count, counts.skipped_in_a_row))
        return Verdict.SKIP

    @override
    def end_batch(self, batch: Batch) -> None:
        if self._reports or self._run.doubt.reason:
            self._judge_the_weights()
        if self._reports:
            reports, self._reports = self._reports, []
            if errors := [error for report in reports if (error := report()) is not None]:
                raise errors[-1]

    def _judge_the_weights(self) -> None:
        """One failed step is a bad batch, unless the weights are not finite. A second puts them in doubt."""
        in_a_row = max((counts.skipped_in_a_row for counts in self._guard._counts.values()), default=0)
        if in_a_row > 1:
            self._run.doubt.raise_(self, f"{in_a_row} steps in a row were not finite")
        elif in_a_row and self._has_a_nan_weight():
            self._run.doubt.raise_(self, "some of them are NaN")
        else:
            self._run.doubt.settle(self)

    def _has_a_nan_weight(self) -> bool:
        shards = self._run.adapter.weights.values()
        return self._host.group.any([any(bool(shard.read().isnan().any()) for shard in shards)])[0]

    def _report_overflow(self, step: int, scale: float, count: int) -> None:
        message = f"Step {step} was skipped: the gradients overflowed at a loss scale of {scale:g}."
        report_incident(self._host, "overflow", message, step=step, count=count, routine=True, loss_scale=scale)

    def _report_failure(self, fault: Fault, scale: float | None, count: int, in_a_row: int) -> NonFiniteError | None:
        """Returns the error to raise, if the guard gives up."""
        message = f"Step {fault.step} was skipped: {_causes(fault, scale)}. {fault}"
        parameters = fault.parameters[:_MOST_PARAMETERS_RECORDED]
        report_fault(self._host, "skip", message, fault, count=count, parameters=parameters)
        if self._guard.action == "raise":
            ending = "The model is as it was before. Use `action='skip'` to pass over such steps."
        elif in_a_row >= self._guard.max_consecutive:
            ending = (
                f"That makes {in_a_row} in a row, the limit of `max_consecutive`. "
                "The model is as it was before them. Check the data, lower the learning rate, or raise the limit."
            )
        else:
            return None
        return NonFiniteError(f"{message} {ending}", **fault.fields())


def _causes(fault: Fault, scale: float | None) -> str:
    causes = []
    if any(severity(loss) == math.inf for loss in fault.losses):
        causes.append("the loss is not finite")
    elif fault.parameters:  # After a bad loss all gradients are bad, and their names say nothing.
        causes.append(f"the gradients of {names.listed(fault.modules or fault.parameters, 3)} are not finite")
    if scale is not None:
        causes.append(f"the loss scaler has not recovered, at a scale of {scale:g}")
    return ", and ".join(causes) or "the gradient norm overflows"
