"""Gradient clipping by the true global norm, or by value."""

from dataclasses import dataclass, replace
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
from lightning_ballast.rules.clipping import clip_coefficient, is_informative
from lightning_ballast.shardwise.gradients import clamp_, largest_element, multiply_, squared_norm

_NAMED_RULES = {"adaptive": AdaptiveNorm, "zscore": ZScoreNorm, "percentile": PercentileNorm}
_OTHERS = "ballast/squared_norm_of_other_optimizers"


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
        joint: Take one norm over all optimizers, for those that share a backward, such as Muon and AdamW.

    It logs `grad_norm`, `max_grad_norm` and `grad_clip_fraction`.

    Raises:
        ConfigurationError: An argument is wrong, or the Trainer or DeepSpeed clips too.

    >>> GradientClip(1.0).rule
    FixedNorm(max_norm=1.0)
    """

    checkpoint_key = "ballast.GradientClip"

    joint = False

    def __init__(self, max_norm: float | str | NormRule | ByValue = "adaptive", *, joint: bool = False) -> None:
        self.rule = _as_rule(max_norm)
        self.joint = arguments.flag("joint", joint)
        if self.joint and isinstance(self.rule, ByValue):
            raise ConfigurationError(f"`joint=True` joins norms, and {self.rule} takes none. Remove `joint`.")
        self._records: dict[int, _Record] = {}
        self._model = LastModel()

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(rule := self.rule, ZScoreNorm):  # An earlier release may have pickled a shorter history.
            self._records = {i: replace(each, history=rule.resume(each.history)) for i, each in self._records.items()}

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
        self._coefficient = self._clipped = torch.zeros(())
        self._threshold: Tensor | None = None
        """None for a rule that clips by value."""
        self._metrics: dict[str, Tensor] = {}

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        rule, group = self._clip.rule, step.adapter.group
        if isinstance(rule, ByValue):
            return {"ranks_over_max_value": largest_element(step.gradients, group) > rule.max_value}
        if not (self._clip.joint and step.leads and len(self._host.optimizers) > 1):
            return {}
        counted, squares = step.names | step.adapter.updates.frozen, []
        for other in self._host.optimizers:
            if other is not step.optimizer:
                squares.append(squared_norm(step.adapter.gradients(other).without(counted), group))
                counted |= step.adapter.optimized(other)
        return {_OTHERS: torch.stack(squares).sum()}

    @override
    def before_update(self, step: Step) -> None:
        if self._follows(step):
            multiply_(step.gradients, self._coefficient)
            return
        index, norm = self._index(step), self._norm_of(step)
        record = self._clip._records[index] = (self._clip._records.get(index) or self._new_record()).to(norm)
        if isinstance(self._clip.rule, NormRule):
            self._threshold = self._clip.rule.threshold(record.history, norm)
            self._coefficient = clip_coefficient(norm, self._threshold)
            self._clipped = self._coefficient < 1
            multiply_(step.gradients, self._coefficient)
        else:
            self._clipped = step.totals["ranks_over_max_value"] > 0
            clamp_(step.gradients, self._clip.rule.max_value, norm)

    @override
    def after_update(self, step: Step) -> None:
        if self._follows(step):
            return
        index, norm = self._index(step), self._norm_of(step)
        suffix = f"/optimizer_{index}" if len(self._host.optimizers) > 1 and not self._clip.joint else ""
        self._metrics[f"grad_norm{suffix}"] = norm
        if not step.applied:
            return
        old = self._clip._records[index]
        history = old.history
        if isinstance(self._clip.rule, NormRule):
            history = self._clip.rule.record(history, norm).where(is_informative(norm), history)
        new = self._clip._records[index] = _Record(history, old.steps + 1, old.clipped_steps + self._clipped)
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

    def _follows(self, step: Step) -> bool:
        """Whether the norm of an earlier optimizer's step has covered this one."""
        return self._clip.joint and not step.leads

    def _index(self, step: Step) -> int:
        return 0 if self._clip.joint else step.optimizer_index

    def _norm_of(self, step: Step) -> Tensor:
        return (step.norm.square() + step.totals[_OTHERS]).sqrt() if _OTHERS in step.measured else step.norm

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
