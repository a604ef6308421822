"""Gradient clipping by the true global norm, or by value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Batch, LastModel, Phases, Rewindable, Run, Step
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules import AdaptiveNorm, ByValue, FixedNorm, NormRule, PercentileNorm, ZScoreNorm
from lightning_ballast.rules.clipping import clip_coefficient
from lightning_ballast.shardwise.gradients import clamp_, largest_element, multiply_

_NAMED_RULES = {"adaptive": AdaptiveNorm, "zscore": ZScoreNorm, "percentile": PercentileNorm}


@dataclass(frozen=True)
class _Record:
    """What one optimizer's applied steps have been like."""

    history: Tensor
    steps: int
    clipped_steps: Tensor

    def to(self, *where: Any) -> "_Record":
        return _Record(self.history.to(*where), self.steps, self.clipped_steps.to(*where))


class GradientClip(SavedCallback):
    """Clips the gradient of the whole model, however it is sharded, replicated or scaled.

    Args:
        max_norm: A number, "adaptive", "zscore", "percentile", or a rule from `lightning_ballast.rules`.

    It logs `grad_norm`, `max_grad_norm` and `grad_clip_fraction`.

    Raises:
        ConfigurationError: An argument is wrong, or the Trainer or DeepSpeed clips too.

    >>> GradientClip(1.0).rule
    FixedNorm(max_norm=1.0)
    """

    checkpoint_key = "ballast.GradientClip"

    def __init__(self, max_norm: float | str | NormRule | ByValue = "adaptive") -> None:
        self.rule = _as_rule(max_norm)
        self._records: dict[int, _Record] = {}
        self._model = LastModel()

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        run.host.check_clipping()
        if run.checkpoint_lacks(self, "The clipping history starts afresh."):
            self._records = {}
        elif self._records and self._model.is_other_than(run.host.module):
            log.warning("GradientClip was last used with another model. The clipping history starts afresh.")
            self._records = {}
        self._model = LastModel(run.host.module)
        return _Clipping(self, run)

    @override
    def _save(self) -> dict[str, Any]:
        return {
            "rule": type(self.rule).__name__,
            "optimizers": {
                index: {
                    "history": record.history.cpu(),
                    "steps": record.steps,
                    "clipped_steps": int(record.clipped_steps),
                }
                for index, record in self._records.items()
            },
        }

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, rule=str, optimizers=dict)
        for saved in state["optimizers"].values():
            check_fields(saved, self.state_key, history=Tensor, steps=int, clipped_steps=int)
        self._model = LastModel()  # The state belongs to whichever model runs next.
        if state["rule"] != type(self.rule).__name__:
            log.warning(f"The checkpoint clipped with {state['rule']}, not {self.rule}. The history starts afresh.")
            self._records = {}
            return
        self._records = {
            index: _Record(
                self.rule.resume(saved["history"]) if isinstance(self.rule, NormRule) else saved["history"],
                saved["steps"],
                torch.tensor(saved["clipped_steps"]),
            )
            for index, saved in state["optimizers"].items()
        }


class _Clipping(Phases, Rewindable):
    reads_norm = True

    def __init__(self, clip: GradientClip, run: Run) -> None:
        self._clip, self._host = clip, run.host
        self._clipped = torch.zeros(())
        self._threshold: Tensor | None = None
        """None for a rule that clips by value."""
        self._metrics: dict[str, Tensor] = {}

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        if isinstance(self._clip.rule, NormRule):
            return {}
        return {"ranks_over_max_value": largest_element(step.gradients, step.adapter.group) > self._clip.rule.max_value}

    @override
    def before_update(self, step: Step) -> None:
        index, norm = step.optimizer_index, step.norm
        record = self._clip._records[index] = (self._clip._records.get(index) or self._new_record()).to(norm)
        if isinstance(self._clip.rule, NormRule):
            self._threshold = self._clip.rule.threshold(record.history, norm)
            coefficient = clip_coefficient(norm, self._threshold)
            self._clipped = coefficient < 1
            multiply_(step.gradients, coefficient)
        else:
            self._clipped = step.totals["ranks_over_max_value"] > 0
            clamp_(step.gradients, self._clip.rule.max_value, norm)

    @override
    def after_update(self, step: Step) -> None:
        self._metrics[f"grad_norm{self._suffix(step)}"] = step.norm
        if not step.applied:
            return
        old, norm = self._clip._records[step.optimizer_index], step.norm
        history = old.history
        if isinstance(self._clip.rule, NormRule):
            history = self._clip.rule.record(history, norm).where(norm.isfinite(), history)
        new = self._clip._records[step.optimizer_index] = _Record(
            history, old.steps + 1, old.clipped_steps + self._clipped
        )
        suffix = self._suffix(step)
        self._metrics[f"grad_clip_fraction{suffix}"] = new.clipped_steps / new.steps
        if self._threshold is not None:
            self._metrics[f"max_grad_norm{suffix}"] = self._threshold

    @override
    def mark(self) -> Any:
        return dict(self._clip._records)

    @override
    def rewind(self, mark: Any) -> None:
        self._clip._records = dict(mark)

    @override
    def record(self, batch: Batch) -> None:
        metrics, self._metrics = self._metrics, {}
        self._host.log_step(metrics)

    def _suffix(self, step: Step) -> str:
        return f"/optimizer_{step.optimizer_index}" if len(self._host.optimizers) > 1 else ""

    def _new_record(self) -> _Record:
        return _Record(
            self._clip.rule.start() if isinstance(self._clip.rule, NormRule) else torch.empty(0), 0, torch.zeros(())
        )


def _as_rule(max_norm: Any) -> NormRule | ByValue:
    if isinstance(max_norm, NormRule | ByValue):
        return max_norm
    if arguments.is_number(max_norm):
        return FixedNorm(max_norm)
    if isinstance(max_norm, str) and max_norm in _NAMED_RULES:
        return _NAMED_RULES[max_norm]()
    raise ConfigurationError(
        f"`max_norm` must be a positive number, one of {', '.join(map(repr, _NAMED_RULES))}, or a clipping rule "
        f"from `lightning_ballast.rules`; got {max_norm!r}."
    )
