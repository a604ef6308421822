"""How each kind of rule measures and changes the gradients of one optimizer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast.core import Step
from lightning_ballast.rules import AdaptiveNorm, ByValue, NormRule, PerTensorNorm
from lightning_ballast.rules.clipping import clip_coefficient, is_informative
from lightning_ballast.shardwise.gradients import EachTensor, clamp_, largest_element, multiply_
from lightning_ballast.strategy.model import OUTSIDE_THE_MODEL

Rule = NormRule | ByValue | PerTensorNorm


@dataclass(frozen=True)
class Record:
    """What one optimizer's applied steps have been like."""

    history: Tensor
    steps: int
    clipped_steps: Tensor
    names: tuple[str, ...] = ()
    """The parameters that the history's columns belong to, if it has one for each."""

    def to(self, *where: Any) -> "Record":
        return Record(self.history.to(*where), self.steps, self.clipped_steps.to(*where), self.names)


class Clipper:
    """Leaves the gradients as they are. Its subclasses clip."""

    def __init__(self) -> None:
        self.metrics: dict[str, Tensor] = {}
        """Those of the latest `clip`."""

    def measure(self, step: Step) -> dict[str, Tensor]:
        return {}

    def fitted(self, record: Record | None) -> Record:
        """Returns the record that this step builds on."""
        return record or Record(torch.empty(0), 0, torch.zeros(()))

    def clip(self, step: Step, history: Tensor, norm: Tensor) -> Tensor:
        """Returns whether it has changed anything."""
        return torch.zeros_like(norm)

    def clip_alike(self, step: Step) -> None:
        """Does to another optimizer's gradients what the latest `clip` did. Only a global norm allows that."""
        raise NotImplementedError

    def recorded(self, history: Tensor, norm: Tensor) -> Tensor:
        """Returns the history after an applied step."""
        return history


class _ByNorm(Clipper):
    def __init__(self, rule: NormRule) -> None:
        super().__init__()
        self._rule, self._coefficient = rule, torch.ones(())

    @override
    def fitted(self, record: Record | None) -> Record:
        return record or Record(self._rule.start(), 0, torch.zeros(()))

    @override
    def clip(self, step: Step, history: Tensor, norm: Tensor) -> Tensor:
        threshold = self.metrics["max_grad_norm"] = self._rule.threshold(history, norm)
        self._coefficient = clip_coefficient(norm, threshold)
        self.clip_alike(step)
        return self._coefficient < 1

    @override
    def clip_alike(self, step: Step) -> None:
        multiply_(step.gradients, self._coefficient)

    @override
    def recorded(self, history: Tensor, norm: Tensor) -> Tensor:
        rule = self._rule
        if type(rule) is AdaptiveNorm:  # Its threshold takes more kernels than all the rest.
            new = rule.record_under(self.metrics["max_grad_norm"], history, norm)
        else:
            new = rule.record(history, norm)
        return new.where(is_informative(norm), history)


class _ByValue(Clipper):
    def __init__(self, rule: ByValue) -> None:
        super().__init__()
        self._bound = rule.max_value

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        return {"ranks_over_max_value": largest_element(step.gradients, step.adapter.group) > self._bound}

    @override
    def clip(self, step: Step, history: Tensor, norm: Tensor) -> Tensor:
        clamp_(step.gradients, self._bound, norm)
        return step.totals["ranks_over_max_value"] > 0


class _PerTensor(Clipper):
    _SQUARES = "ballast/squared_norms_to_clip"

    def __init__(self, rule: PerTensorNorm) -> None:
        super().__init__()
        self._rule = rule
        self._held: frozenset[str] | None = None

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        if step.names is not self._held:  # Fine-tuning callbacks add parameters to an optimizer as they go.
            self._held, self._names = step.names, (*sorted(step.names), OUTSIDE_THE_MODEL)
            self._tensors = EachTensor({name: place for place, name in enumerate(self._names)}, step.adapter.group)
        squares = self._tensors.squared_norms(step.gradients)
        # Their sum spares the core a second pass over the gradients.
        return {self._SQUARES: squares, "ballast/squared_norm": squares.sum()}

    @override
    def fitted(self, record: Record | None) -> Record:
        """The history goes by name, since another engine's optimizer may hold more parameters, or fewer."""
        record = record or Record(self._rule.start(0), 0, torch.zeros(()))
        if record.names == self._names:
            return record
        columns = {name: column for column, name in enumerate(record.names)}
        with_blank = torch.cat([record.history, self._rule.start(1).to(record.history)], dim=1)
        history = with_blank[:, [columns.get(name, -1) for name in self._names]]
        return replace(record, history=history, names=self._names)

    @override
    def clip(self, step: Step, history: Tensor, norm: Tensor) -> Tensor:
        norms = step.vectors[self._SQUARES].sqrt()
        coefficients = self._rule.coefficients(history, norms, norm)
        self._tensors.multiply_(step.gradients, coefficients)
        self._clipped_norms = coefficients * norms
        clipped = self.metrics["clipped_tensors"] = (self._clipped_norms < norms).sum().to(norm)
        return clipped > 0

    @override
    def recorded(self, history: Tensor, norm: Tensor) -> Tensor:
        return self._rule.record(history, self._clipped_norms).where(norm.isfinite(), history)


def clipper_for(rule: Rule | None) -> Clipper:
    if isinstance(rule, NormRule):
        return _ByNorm(rule)
    if isinstance(rule, ByValue):
        return _ByValue(rule)
    return Clipper() if rule is None else _PerTensor(rule)
