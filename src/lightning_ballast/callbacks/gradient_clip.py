"""Gradient clipping by the true global norm, or by value."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import StatefulCallback
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.frameworks import overrides
from lightning_ballast.rules import AdaptiveNorm, ByValue, FixedNorm, NormRule, PercentileNorm, ZScoreNorm
from lightning_ballast.rules.clipping import clip_coefficient
from lightning_ballast.shardwise.gradients import clamp_, largest_element, multiply_
from lightning_ballast.step import Step
from lightning_ballast.step.reporting import log_step
from lightning_ballast.strategy import Adapter

_NAMED_RULES = {"adaptive": AdaptiveNorm, "zscore": ZScoreNorm, "percentile": PercentileNorm}


@dataclass(frozen=True)
class _Record:
    """What one optimizer's applied steps have been like."""

    history: Tensor
    steps: int
    clipped_steps: Tensor

    def to(self, *where: Any) -> "_Record":
        return _Record(self.history.to(*where), self.steps, self.clipped_steps.to(*where))


class GradientClip(StatefulCallback):
    """Clips the gradient of the whole model, however it is sharded, replicated or scaled.

    Args:
        max_norm: A number, "adaptive", "zscore", "percentile", or a rule from `lightning_ballast.rules`.

    >>> GradientClip(1.0).rule
    FixedNorm(max_norm=1.0)
    """

    checkpoint_key = "ballast.GradientClip"
    reads_norm = True

    def __init__(self, max_norm: float | str | NormRule | ByValue = "adaptive") -> None:
        self.rule = _as_rule(max_norm)
        self._records: dict[int, _Record] = {}
        self._model: weakref.ref[nn.Module] | None = None
        self._threshold: Tensor | None = None
        self._clipped = torch.zeros(())
        self._metrics: dict[str, Tensor] = {}

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if trainer.state.fn != "fit":
            return
        value = trainer.gradient_clip_val
        if other := (f"`Trainer(gradient_clip_val={value})`" if value else adapter.own_clipping()):
            raise ConfigurationError(f"GradientClip and {other} would both clip the gradients. Remove one of them.")
        if overrides(trainer.lightning_module, "configure_gradient_clipping"):
            log.warning(
                "The module overrides `configure_gradient_clipping`, which runs after GradientClip has clipped."
            )
        if self._checkpoint_lacks_state(trainer, "The clipping history starts afresh."):
            self._records = {}
        elif self._records and self._model is not None and self._model() is not adapter.module:
            log.warning("GradientClip was last used with another model. The clipping history starts afresh.")
            self._records = {}
        self._model = weakref.ref(adapter.module)

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        if isinstance(self.rule, NormRule):
            return {}
        return {"ranks_over_max_value": largest_element(step.gradients, step.adapter.group) > self.rule.max_value}

    @override
    def before_update(self, step: Step) -> None:
        index, norm = step.optimizer_index, step.norm
        record = self._records[index] = (self._records.get(index) or self._new_record()).to(norm)
        if isinstance(self.rule, NormRule):
            self._threshold = self.rule.threshold(record.history, norm)
            coefficient = clip_coefficient(norm, self._threshold)
            self._clipped = coefficient < 1
            multiply_(step.gradients, coefficient)
        else:
            self._clipped = step.totals["ranks_over_max_value"] > 0
            clamp_(step.gradients, self.rule.max_value, norm)

    @override
    def after_update(self, step: Step) -> None:
        self._metrics[f"grad_norm{self._suffix(step)}"] = step.norm

    @override
    def commit(self, step: Step) -> None:
        old, norm = self._records[step.optimizer_index], step.norm
        history = old.history
        if isinstance(self.rule, NormRule):
            history = self.rule.record(history, norm).where(norm.isfinite(), history)
        new = self._records[step.optimizer_index] = _Record(history, old.steps + 1, old.clipped_steps + self._clipped)
        suffix = self._suffix(step)
        self._metrics[f"grad_clip_fraction{suffix}"] = new.clipped_steps / new.steps
        if self._threshold is not None:
            self._metrics[f"max_grad_norm{suffix}"] = self._threshold

    @override
    def mark(self) -> Any:
        return dict(self._records)

    @override
    def rewind(self, mark: Any) -> None:
        self._records = dict(mark)

    @override
    def end_batch(self, applied: list[Step]) -> None:
        metrics, self._metrics = self._metrics, {}
        log_step(self._trainer, metrics)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_model": None}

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
        self._model = None  # the state belongs to whichever model runs next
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

    def _suffix(self, step: Step) -> str:
        return f"/optimizer_{step.optimizer_index}" if len(self._trainer.optimizers) > 1 else ""

    def _new_record(self) -> _Record:
        return _Record(self.rule.start() if isinstance(self.rule, NormRule) else torch.empty(0), 0, torch.zeros(()))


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
