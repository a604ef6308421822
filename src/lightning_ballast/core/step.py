"""The order of a training step. A host nests these blocks around its own work, as `Loop.step` shows:

with steps.batch():
    with steps.undoing_bad_steps():
        with steps.backward(loss):  # after each forward
            ...
        with steps.update(optimizer), adapter.updates.controlling(optimizer):
            optimizer.step()
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.core.host import Host
from lightning_ballast.core.losses import LossPart, StepLoss
from lightning_ballast.core.phases import Batch, Phases, Step, Verdict
from lightning_ballast.core.training_state import ForwardState
from lightning_ballast.core.verdicts import Verdicts
from lightning_ballast.errors import BallastError, ConfigurationError, UnsupportedError
from lightning_ballast.strategy import Adapter


class TrainingSteps:
    """An exception that leaves a block skips the phases at its end, since the other ranks may be gone."""

    def __init__(self, host: Host, adapter: Adapter, features: Sequence[Phases]) -> None:
        self._host, self._adapter, self._features = host, adapter, features
        self._verdicts = Verdicts(features)
        self._judged = adapter.updates.may_withhold = self._verdicts.judged
        self._loss, self._forward_state = StepLoss(), ForwardState(adapter)
        self._batch = Batch(None, accumulates=False)
        for feature in features:
            if type(feature).judge is not Phases.judge and not feature.judges:
                raise ConfigurationError(f"{type(feature).__name__} overrides `judge`. Set `judges = True` on it.")
        if self._judged and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in host.optimizers):
            raise UnsupportedError(
                "L-BFGS moves the weights several times in one step, so a step cannot be withheld. "
                "Use another optimizer, or remove NonFiniteGuard and SpikeRollback."
            )

    @contextmanager
    def batch(self, data: Any = None, *, failed: Callable[[], bool] = lambda: False) -> Iterator[Batch]:
        """If `failed()` at its end, the batch has run and something else has raised, so a checkpoint may follow."""
        begins_step, batch = not self._batch.accumulates, Batch(data)
        self._batch = batch
        self._verdicts.forget_leader()
        for feature in self._features:
            feature.choose_trainable(batch)
        for feature in self._features:
            feature.before_forward(batch)
        if self._judged and begins_step:
            self._forward_state.take()
        yield batch
        self._loss.end_batch()
        with torch.no_grad():
            batch.afterwards.close()
            for feature in self._features:
                feature.edit_model(batch)
            for feature in self._features:
                feature.record(batch)
            if not failed():
                self._end_batch(batch)

    def abandon(self) -> None:
        """Forgets the forwards and backwards of a step that an exception has cut short."""
        self._batch.accumulates, self._loss = False, StepLoss()
        if self._judged:
            self._forward_state.put_back()

    @contextmanager
    def undoing_bad_steps(self) -> Iterator[None]:
        """It ends as soon as the weights can be edited, so that no other code sees or saves the bad state."""
        yield
        batch = self._batch
        if batch.faults and batch.investigate is not None:
            with torch.no_grad():
                self._forward_state.put_back()
            batch.investigate()
        with torch.no_grad():
            if batch.verdict is Verdict.ROLL_BACK and batch.roll_back is not None:
                batch.roll_back()
                batch.applied.clear()
            elif batch.verdict is not Verdict.APPLY:
                self._forward_state.put_back()

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        self._verdicts.forget_leader()
        if self._judged:
            host, group = self._host, self._adapter.group
            wide = loss.detach().to(group.device, group.statistics_dtype).sum()
            self._batch.losses.append(value := host.true_loss(wide, self._adapter))
            self._loss.add(LossPart(value, host.epoch, host.batch_index))
        for feature in self._features:
            feature.before_backward(loss)
        yield
        self._adapter.updates.after_backward()
        for feature in self._features:
            feature.after_backward()
        self._adapter.finish_reduction()

    @contextmanager
    def update(self, optimizer: Optimizer) -> Iterator[None]:
        """Enter when the gradients are reduced and the engine will really step. The optimizer steps inside."""
        host, updates, batch = self._host, self._adapter.updates, self._batch
        step = Step(host, batch, self._adapter, optimizer, self._index_of(optimizer), host.step)
        batch.accumulates = False
        with torch.no_grad():
            updates.begin(optimizer)
            was_applied = self._adapter.watch_step(optimizer)
            step.local_loss = self._loss.take(mean=not host.steps_by_hand)
            step.loss_parts = self._loss.parts
            step.verdict = self._verdicts.decide(step)
            batch.verdict = max(batch.verdict, step.verdict)
            if step.verdict is Verdict.APPLY:
                for feature in self._features:
                    feature.before_update(step)
            else:
                updates.withhold(optimizer)
        vars(step).pop("gradients", None)  # They would outlive the engine's own references.
        yield
        with torch.no_grad():
            step.applied = step.verdict is Verdict.APPLY and was_applied(self._judged and step.readings.finite)
            updates.finish(optimizer, applied=step.applied)
            if step.applied:
                batch.applied.append(step)
            for feature in self._features:
                feature.after_update(step)

    def _end_batch(self, batch: Batch) -> None:
        """A feature may give up here, on all ranks together. The others must not depend on coming before it."""
        errors = []
        for feature in self._features:
            try:
                feature.end_batch(batch)
            except BallastError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _index_of(self, optimizer: Optimizer) -> int:
        for index, known in enumerate(self._host.optimizers):
            if known is optimizer:
                return index
        raise UnsupportedError(
            f"A {type(optimizer).__name__} is stepping that is not in `trainer.optimizers`. "
            "Return it from `configure_optimizers`."
        )
