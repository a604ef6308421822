"""The order of a training step. A host makes these calls around its own work, as `Loop.step` shows:

steps.begin_batch()
steps.begin_backward(loss)  # after each forward
...
steps.end_backward()
steps.begin_update(optimizer)
with adapter.updates.controlling(optimizer):
    optimizer.step()
steps.end_update()
steps.undo_bad_steps()
steps.end_batch()

Each call also announces the activity that it begins.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.core.generators import Seeds
from lightning_ballast.core.host import Host
from lightning_ballast.core.phases import (
    Batch,
    LossPart,
    Phases,
    Step,
    Verdict,
    Weighing,
    methods_by_phase,
)
from lightning_ballast.core.step_loss import StepLoss
from lightning_ballast.core.verdicts import Verdicts
from lightning_ballast.core.weights import LossWeight
from lightning_ballast.errors import BallastError, ConfigurationError, UnsupportedError
from lightning_ballast.shardwise.gradients import multiply_
from lightning_ballast.state import ForwardState, Tallies
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.nan_checks import NanWaiver


class TrainingSteps:
    """Calls the features' phases in their order.

    After an exception the host leaves the `end_` calls out, since the other ranks may be gone.
    """

    def __init__(
        self,
        host: Host,
        adapter: Adapter,
        features: Sequence[Phases],
        seeds: Seeds,
        tallies: Tallies,
        waiver: NanWaiver,
        drop: Callable[[object, UnsupportedError], bool],
    ) -> None:
        """`drop` is given phases that refuse the job, and tells whether the run goes on without them."""
        self._tallies, self._waiver, self._drop = tallies, waiver, drop
        self._host, self._adapter = host, adapter
        self.follow(features)
        self._weighing = next((each for each in features if isinstance(each, Weighing)), None)
        self._enter = host.activity.enter
        self._callers_activity = "forward" if host.steps_by_hand else "other"
        self._loss, self._forward_state = StepLoss(), ForwardState(adapter)
        self._batch, self._seeds = Batch(None, accumulates=False), seeds
        self._unscaled_rates: list[tuple[dict[str, Any], Any]] = []
        for feature in features:
            if type(feature).judge is not Phases.judge and not feature.judges:
                raise ConfigurationError(f"{type(feature).__name__} overrides `judge`. Set `judges = True` on it.")

    def follow(self, features: Sequence[Phases]) -> None:
        """Calls just these from now on. Some may be left out at any moment, but none can join."""
        self._by_phase, self._verdicts = methods_by_phase(features), Verdicts(features, self._adapter.group)
        self._judged = self._adapter.updates.may_withhold = self._verdicts.judged

    @property
    def is_judged(self) -> bool:
        """Whether a step may be withheld."""
        return self._judged

    @property
    def is_unfinished(self) -> bool:
        """Whether the last batch belongs to a step that is still to be taken."""
        return self._batch.accumulates

    def see_data(self, data: Any) -> None:
        """Shows the features a batch that `begin_batch` is not given."""
        for after_fetch in self._by_phase["after_fetch"]:
            after_fetch(data)

    def begin_batch(self, data: Any = None) -> Batch:
        self._enter("other")
        if data is not None:
            self.see_data(data)
        begins_step, batch = not self._batch.accumulates, Batch(data)
        self._batch = batch
        self._verdicts.forget_leader()
        self._run_phase("choose_trainable", batch)
        self._run_phase("before_forward", batch)
        if self._judged and begins_step:
            self._forward_state.take_for_a_skip()
            self._tallies.take(self._forward_state.structure)
            self._waiver.clear()
        elif self._judged:
            self._tallies.go_on()
        self._waiver.switch(on=True)
        self._enter("forward")
        return batch

    def weigh(self, data: Any) -> LossWeight | None:
        """Returns what a host with `Accumulation` sets as `Batch.weight`, before that batch's backward."""
        return None if self._weighing is None else self._weighing.weigh(data)

    def forget_losses(self) -> None:
        """Call it where the host drops the gradients, since an epoch may have ended in the middle of a step."""
        self._loss = StepLoss()

    def weighted(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        """The block for the engine's backward. It gives the loss to run that on."""
        return nullcontext(loss) if (weight := self._batch.weight) is None else weight.weighted(loss)

    def begin_backward(self, loss: Tensor) -> None:
        self._enter("backward")
        self._verdicts.forget_leader()
        if (weight := self._batch.weight) is not None or self._judged:
            host, group = self._host, self._adapter.group
            wide = loss.detach().to(group.device, group.statistics_dtype, copy=True)  # The module may change it.
            value = host.true_loss(wide.sum() if wide.ndim else wide, self._adapter)
            self._batch.losses.append(value := value if weight is None else weight.counted(value))
            self._loss.add(LossPart(self._waiver.spoil(value), host.epoch, host.batch_index, weight))
        self._run_phase("before_backward", loss)

    def end_backward(self) -> None:
        self._adapter.updates.after_backward()
        self._run_phase("after_backward")
        self._adapter.finish_reduction()
        self._enter(self._callers_activity)

    def correct_gradients(self) -> None:
        """Makes weighted gradients the true ones, for code that cannot wait for the count in the step's all-reduce."""
        if weights := self._loss.take_uncorrected():
            adapter, group = self._adapter, self._adapter.group
            with torch.no_grad():
                adapter.watcher.expire()
                total = group.sum_(torch.stack([weight.items for weight in weights]).sum())
                adapter.note_scaled_gradients(factor := weights[-1].correction(total, group.size))
                for optimizer in self._host.optimizers:
                    multiply_(adapter.gradients(optimizer), factor)

    def begin_update(self, optimizer: Optimizer) -> None:
        """Measures and judges a step. Call it when the gradients are reduced and the engine will really step."""
        self._enter("optimizer")
        host, updates, batch = self._host, self._adapter.updates, self._batch
        step = self._step = Step(host, batch, self._adapter, optimizer, self._index_of(optimizer), host.step)
        batch.accumulates = False
        self.restore_rates()  # L-BFGS begins several times in one step.
        with torch.set_grad_enabled(False):
            self._adapter.watcher.expire()
            updates.begin(optimizer)
            self._was_applied = self._adapter.watch_step(optimizer)
            step.local_loss = self._loss.take(mean=not host.steps_by_hand)
            step.loss_parts, step.local_items = self._loss.parts, self._loss.items
            if self._weighing is not None:
                if self._verdicts.needs_true_gradients or len(host.optimizers) > 1:
                    self.correct_gradients()
                step.uncorrected = next(reversed(self._loss.take_uncorrected()), None)
            step.verdict = self._decide(step)
            if step.verdict is Verdict.APPLY:
                self._waiver.switch(on=False)  # It is too late to skip the step.
                self._seeds.enter("update", step.number)  # What an update draws must be the same on each replica.
                self._run_phase("before_update", step)
                step.scale_gradients()
                self._scale_rates(step)
            else:
                batch.verdict = max(batch.verdict, step.verdict)
                updates.withhold(optimizer)
        step.__dict__.pop("_gradients", None)  # They would outlive the engine's own references.

    def end_update(self) -> None:
        step = self._step
        del self._step  # It would keep its batch on the device through the next forward.
        self.restore_rates()
        with torch.set_grad_enabled(False):
            step.applied = step.verdict is Verdict.APPLY and self._was_applied(self._judged and step.readings.finite)
            self._adapter.updates.finish(step.optimizer, applied=step.applied)
            if step.applied:
                step.batch.applied.append(step)
            self._run_phase("after_update", step)
        self._waiver.switch(on=True)
        if self._seeds.root is not None and self._host.steps_by_hand:  # Another forward may follow.
            self._seeds.enter("after update", step.number, self._host.data_share[0])
        self._enter(self._callers_activity)

    def restore_rates(self) -> None:
        """Undoes the features' factors. Call it also if the optimizer's step raises, since a checkpoint may follow."""
        while self._unscaled_rates:
            group, rate = self._unscaled_rates.pop()
            group["lr"] = rate

    def undo_bad_steps(self) -> None:
        """Carries out a skip or a rollback.

        Call it as soon as the weights can be edited, so that no other code sees or saves the bad state.
        """
        batch = self._batch
        self._adapter.watcher.expire()
        if batch.faults and batch.investigate is not None:
            with torch.no_grad():
                self._forward_state.put_back()
            batch.investigate()
        self._waiver.switch(on=False)
        if batch.verdict is not Verdict.APPLY:
            self._tallies.put_back()
            with torch.no_grad():
                self._forward_state.put_back()  # A restore point lacks the modules that have joined since it was taken.
                if batch.verdict is Verdict.ROLL_BACK and batch.roll_back is not None:
                    batch.roll_back()
                    batch.applied.clear()
        self._waiver.switch(on=True)  # A feature may run a batch again.
        self._run_phase("review", batch)
        self._waiver.switch(on=False)

    def undo_tallies(self) -> None:
        """Undoes what other code has added to the metrics since `undo_bad_steps`, if the step was withheld."""
        if self._batch.verdict is not Verdict.APPLY:
            self._tallies.put_back()

    def close_batch(self) -> None:
        """A host that runs the user's hooks at a batch's end calls it after the last of them."""
        self.undo_tallies()
        if self._batch.accumulates:
            self._tallies.pause()
        else:
            self._tallies.forget()

    def end_batch(self, *, failed: bool = False) -> None:
        """Runs the last phases. With `failed`, other code has raised since the batch, and a checkpoint may follow."""
        self._enter("other")
        batch = self._batch
        self._loss.end_batch()
        if self._judged and not batch.accumulates:
            self._forward_state.forget()
        with torch.set_grad_enabled(False):
            if "afterwards" in batch.__dict__:
                batch.afterwards.close()
            self._run_phase("edit_model", batch)
            self._run_phase("record", batch)
            if not batch.accumulates:  # If an average has moved, this check has been made already.
                self._adapter.watcher.follow_replacements()
            self._adapter.watcher.expire()
            # A feature may give up here, on all ranks together. The others must not depend on coming before it.
            errors = []
            for end_batch in () if failed else self._by_phase["end_batch"]:
                try:
                    end_batch(batch)
                except BallastError as error:
                    errors.append(error)
        batch.data = None  # A batch and its steps refer to each other, so only the garbage collector would free it.
        if errors:
            raise errors[0]

    def abandon(self) -> None:
        """Forgets the forwards and backwards of a step that an exception has cut short."""
        self._batch.accumulates, self._loss = False, StepLoss()
        self.restore_rates()
        self._waiver.switch(on=False)
        if self._judged:
            self._forward_state.put_back()
            self._tallies.put_back()

    def _decide(self, step: Step) -> Verdict:
        try:
            return self._verdicts.decide(step)
        except UnsupportedError as error:  # The step cannot be measured, as when the model has gained a parameter.
            if not self._judged:
                raise
            self._adapter.updates.cannot_withhold(str(error))
        return self._verdicts.decide(step)

    def _scale_rates(self, step: Step) -> None:
        """Applies the factors, sorted so that not even the rounding depends on the order of the features."""
        for group, factor in sorted(step.rate_factors, key=lambda request: request[1]):
            if (rate := group.get("lr")) is None:
                raise ConfigurationError(
                    f"{type(step.optimizer).__name__} has no learning rate that could be scaled. Give it one."
                )
            self._unscaled_rates.append((group, rate))
            group["lr"] = rate * factor

    def _run_phase(self, phase: str, *args: Any) -> None:
        self._adapter.watcher.expire()  # The user's code, or an earlier phase, may have replaced some tensors.
        for method in self._by_phase[phase]:
            try:
                method(*args)
            except UnsupportedError as error:
                if not self._drop(getattr(method, "__self__", None), error):
                    raise

    def _index_of(self, optimizer: Optimizer) -> int:
        for index, known in enumerate(self._host.optimizers):
            if known is optimizer:
                return index
        raise UnsupportedError(
            f"A {type(optimizer).__name__} is stepping that is not in `trainer.optimizers`. "
            "Return it from `configure_optimizers`."
        )
