"""Skips a step in which any rank has a NaN or an infinity."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.checkpoint.state import check_fields, load_counts
from lightning_ballast.core import Batch, Phases, Run, Step, Verdict
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import NonFiniteError

_MOST_ROUTINE_OVERFLOWS = 40
"""In a row. A scale of 2**32 reaches 1 within that many, and a fixed scale never moves."""
_MOST_PARAMETERS_RECORDED = 20


@dataclass
class _Counts:
    """For one optimizer."""

    skipped: int = 0
    skipped_in_a_row: int = 0
    overflows: int = 0
    overflows_in_a_row: int = 0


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
    holds_back_updates = True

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


class _Guarding(Phases):
    judges = True

    def __init__(self, guard: NonFiniteGuard, run: Run) -> None:
        self._guard, self._host = guard, run.host
        self._incidents: list[dict[str, Any]] = []
        self._failure = ""

    @override
    def judge(self, step: Step) -> Verdict:
        counts = self._guard._counts.setdefault(step.optimizer_index, _Counts())
        if step.readings.finite:
            counts.skipped_in_a_row = counts.overflows_in_a_row = 0
            return Verdict.APPLY
        scale = step.adapter.loss_scale() if step.readings.loss_is_finite else None
        if scale is not None and scale > 1 and counts.overflows_in_a_row < _MOST_ROUTINE_OVERFLOWS:
            self._note_overflow(step, counts, scale)
        else:
            self._note_failure(step, counts, scale)
        return Verdict.SKIP

    @override
    def end_batch(self, batch: Batch) -> None:
        incidents, failure, self._incidents, self._failure = self._incidents, self._failure, [], ""
        for incident in incidents:
            report_incident(self._host, **incident)
        if failure:
            raise NonFiniteError(failure)

    def _note(self, kind: str, message: str, **details: Any) -> None:
        """It is reported when the batch is over, since a report may raise."""
        self._incidents.append({"kind": kind, "message": message, **details})

    def _note_overflow(self, step: Step, counts: _Counts, scale: float) -> None:
        counts.overflows += 1
        counts.overflows_in_a_row += 1
        message = f"Step {step.number} was skipped: the gradients overflowed at a loss scale of {scale:g}."
        count = sum(each.overflows for each in self._guard._counts.values())
        self._note("overflow", message, step=step.number, count=count, routine=True, loss_scale=scale)

    def _note_failure(self, step: Step, counts: _Counts, scale: float | None) -> None:
        counts.skipped += 1
        counts.skipped_in_a_row += 1
        ranks, parameters = _find_culprits(step)
        causes = []
        if ranks:
            causes.append(f"the loss is not finite on rank{'s' * (len(ranks) > 1)} {names.listed(map(str, ranks), 8)}")
        if parameters:
            causes.append(f"the gradients of {names.listed(parameters, 3)} are not finite")
        if scale is not None:
            causes.append(f"the loss scaler has not recovered, at a scale of {scale:g}")
        message = f"Step {step.number} was skipped: {', and '.join(causes) or 'the gradient norm overflows'}."
        parameters = parameters[:_MOST_PARAMETERS_RECORDED]
        self._note("skip", message, step=step.number, count=self._guard.num_skipped, ranks=ranks, parameters=parameters)
        if self._guard.action == "raise":
            self._failure = f"{message} The model is as it was before. Use `action='skip'` to pass over such steps."
        elif counts.skipped_in_a_row >= self._guard.max_consecutive:
            self._failure = (
                f"{message} That makes {counts.skipped_in_a_row} in a row, the limit of `max_consecutive`. "
                "The model is as it was before them. Check the data, lower the learning rate, or raise the limit."
            )


def _find_culprits(step: Step) -> tuple[list[int], list[str]]:
    """The ranks with a bad loss, and the parameters with a bad gradient. A collective, on bad steps alone."""
    group, gradients, order = step.adapter.group, step.gradients, list(step.adapter.weights)
    finite = [tensor.isfinite().all().to(group.device) for tensor in gradients.tensors]
    bad = {name for name, ok in zip(gradients.names, finite and torch.stack(finite).tolist(), strict=True) if not ok}
    bad_loss = step.local_loss is not None and not math.isfinite(step.local_loss.item())
    flags = group.any([bad_loss and rank == group.rank for rank in range(group.size)] + [name in bad for name in order])
    ranks = [rank for rank in range(group.size) if flags[rank]]
    return ranks, [name for name, flag in zip(order, flags[group.size :], strict=True) if flag]
