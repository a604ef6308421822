"""The order of a training step. A host nests these blocks around its own work, as `Loop.step` shows:

with steps.batch():
    with steps.undoing_bad_steps():
        with steps.backward(loss):  # after each forward
            ...
        with steps.update(optimizer):
            optimizer.step()
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.core.host import Host
from lightning_ballast.core.losses import StepLoss
from lightning_ballast.core.phases import Batch, Phases, Step, Verdict
from lightning_ballast.errors import BallastError, ConfigurationError, UnsupportedError
from lightning_ballast.shardwise.buffers import BufferCopies
from lightning_ballast.shardwise.gradients import squared_norm
from lightning_ballast.strategy import Adapter


class TrainingSteps:
    """An exception that leaves a block skips the phases at its end, since the other ranks may be gone."""

    def __init__(self, host: Host, adapter: Adapter, features: Sequence[Phases]) -> None:
        self._host, self._adapter, self._features = host, adapter, features
        self._judged = any(feature.judges for feature in features)
        self._reads_norm = self._judged or any(feature.reads_norm for feature in features)
        self._loss, self._buffers = StepLoss(), BufferCopies(adapter.buffers.values())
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
        for feature in self._features:
            feature.choose_trainable(batch)
        for feature in self._features:
            feature.before_forward(batch)
        if self._judged and begins_step:
            self._buffers.take()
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
            self._buffers.put_back()

    @contextmanager
    def undoing_bad_steps(self) -> Iterator[None]:
        """It ends as soon as the weights can be edited, so that no other code sees or saves the bad state."""
        yield
        batch = self._batch
        with torch.no_grad():
            if batch.verdict is Verdict.ROLL_BACK and batch.roll_back is not None:
                batch.roll_back()
                batch.applied.clear()
            elif batch.verdict is not Verdict.APPLY:
                self._buffers.put_back()

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        if self._judged:
            group = self._host.group
            wide = loss.detach().to(group.device, group.statistics_dtype).sum()
            self._loss.add(self._host.true_loss(wide, self._adapter))
        for feature in self._features:
            feature.before_backward(loss)
        yield
        self._adapter.updates.after_backward()
        for feature in self._features:
            feature.after_backward()

    @contextmanager
    def update(self, optimizer: Optimizer) -> Iterator[None]:
        """Enter when the gradients are reduced and the engine will really step. The optimizer steps inside."""
        host, updates, batch = self._host, self._adapter.updates, self._batch
        step = Step(host, batch, self._adapter, optimizer, self._index_of(optimizer), host.step)
        batch.accumulates = False
        with torch.no_grad():
            updates.begin(optimizer)
            was_applied = self._adapter.watch_step(optimizer)
            self._measure(step)
            step.verdict = self._judge(step)
            if step.verdict is Verdict.APPLY:
                for feature in self._features:
                    feature.before_update(step)
            else:
                host.just_before_the_optimizer(partial(updates.withhold, optimizer))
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

    def _measure(self, step: Step) -> None:
        """Packs all that the features need from the other ranks into one all-reduce."""
        group = step.adapter.group
        local = {key: value for feature in self._features for key, value in feature.measure(step).items()}
        if self._reads_norm:
            local["ballast/squared_norm"] = squared_norm(step.gradients, group)
        if self._judged:
            loss = step.local_loss = self._loss.take(mean=not self._host.steps_by_hand)
            local["ballast/ranks_with_loss"] = torch.full_like(local["ballast/squared_norm"], loss is not None)
            local["ballast/loss"] = local["ballast/ranks_with_loss"] if loss is None else loss
        if local:
            packed = torch.stack([value.to(group.device, group.statistics_dtype) for value in local.values()])
            step.measured, step.packed = list(local), group.sum_(packed)

    def _judge(self, step: Step) -> Verdict:
        batch = self._batch
        if batch.verdict is Verdict.ROLL_BACK:  # Another optimizer's step has lost this batch already.
            return Verdict.SKIP
        verdict = max((feature.judge(step) for feature in self._features), default=Verdict.APPLY)
        batch.verdict = max(batch.verdict, verdict)
        return verdict

    def _index_of(self, optimizer: Optimizer) -> int:
        for index, known in enumerate(self._host.optimizers):
            if known is optimizer:
                return index
        raise UnsupportedError(
            f"A {type(optimizer).__name__} is stepping that is not in `trainer.optimizers`. "
            "Return it from `configure_optimizers`."
        )
