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
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.core.generators import Seeds
from lightning_ballast.core.host import Host
from lightning_ballast.core.phases import ITEMS, LOSS, SQUARES, Batch, LossPart, Phases, Step, Verdict, Weighing
from lightning_ballast.core.weights import LossWeight
from lightning_ballast.errors import BallastError, ConfigurationError, UnsupportedError
from lightning_ballast.shardwise.gradients import multiply_, squared_norm
from lightning_ballast.state import ForwardState, Tallies
from lightning_ballast.strategy import Adapter, Group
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
        self._loss, self._forward_state = _StepLoss(), ForwardState(adapter)
        self._batch, self._seeds = Batch(None, accumulates=False), seeds
        self._unscaled_rates: list[tuple[dict[str, Any], Any]] = []
        for feature in features:
            if type(feature).judge is not Phases.judge and not feature.judges:
                raise ConfigurationError(f"{type(feature).__name__} overrides `judge`. Set `judges = True` on it.")

    def follow(self, features: Sequence[Phases]) -> None:
        """Calls just these from now on. Some may be left out at any moment, but none can join."""
        self._by_phase, self._verdicts = _methods_by_phase(features), _Verdicts(features, self._adapter.group)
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
            self._forward_state.take()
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
        self._loss = _StepLoss()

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
        self._batch.accumulates, self._loss = False, _StepLoss()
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


class _Verdicts:
    """Measures and judges steps. Optimizers that step on the same backward get one verdict.

    The first optimizer to step after a backward leads, and those that step before the next backward follow it. The
    leader's update cannot be taken back, so its followers are judged with it. They are known from earlier batches.
    """

    def __init__(self, features: Sequence[Phases], group: Group) -> None:
        by_phase, self._group = _methods_by_phase(features), group
        self._measures, self._judges = by_phase["measure"], by_phase["judge"]
        self.judged = any(feature.judges for feature in features)
        self._reads_norm = self.judged or any(feature.reads_norm for feature in features)
        self.needs_true_gradients = any(
            feature.needs_true_gradients and type(feature).measure is not Phases.measure for feature in features
        )
        self._leader: Step | None = None
        self._judged_ahead: dict[int, Step] = {}
        """The followers that have been judged with the leader, and have not stepped yet."""
        self._followers: dict[int, set[int]] = {}

    def forget_leader(self) -> None:
        """Ends the leader's turn, and drops the gradients that its followers have of a bad step.

        A follower that accumulates for longer would keep them, and stop the leader again and again.
        """
        if self._leader is not None and self._leader.verdict is not Verdict.APPLY:
            for follower in self._judged_ahead.values():
                follower.adapter.updates.discard_gradients(follower.optimizer)
        self._leader, self._judged_ahead = None, {}

    def decide(self, step: Step) -> Verdict:
        leader = self._leader
        if leader is None or leader.optimizer is step.optimizer:
            self._leader, self._judged_ahead = step, {}
            return self._lead(step)
        step.leads = False
        self._followers[leader.optimizer_index].add(step.optimizer_index)
        self._measure([step])
        is_judged = self._judged_ahead.pop(step.optimizer_index, None) is not None
        if leader.verdict is not Verdict.APPLY:
            return Verdict.SKIP
        return Verdict.APPLY if is_judged else self._judge(step)

    def _lead(self, step: Step) -> Verdict:
        if (followers := self._followers.get(step.optimizer_index)) is None:
            self._followers[step.optimizer_index] = set()
        elif not followers:
            self._measure([step])
            return self._judge(step)
        others = [
            replace(step, optimizer=optimizer, optimizer_index=index, leads=False)
            for index, optimizer in enumerate(step.host.optimizers if self.judged else ())
            if index != step.optimizer_index and (followers is None or index in followers)
        ]
        self._measure([step, *others])
        if followers is None:  # Any of them may follow, but only a NaN is known to be a fault so early.
            others = [other for other in others if not other.readings.finite]
        self._judged_ahead = {other.optimizer_index: other for other in others}
        verdicts = (self._judge(each) for each in (step, *others))
        return next((verdict for verdict in verdicts if verdict is not Verdict.APPLY), Verdict.APPLY)

    def _judge(self, step: Step) -> Verdict:
        if step.batch.verdict is Verdict.ROLL_BACK:  # Another optimizer's step has lost this batch already.
            return Verdict.SKIP
        if step.local_items is not None and self.judged and step.numbers[ITEMS] == 0:
            return Verdict.SKIP
        return max([Verdict.APPLY, *[judge(step) for judge in self._judges]])

    def _measure(self, steps: list[Step]) -> None:
        self._sum_up(steps)
        if (weight := (step := steps[0]).uncorrected) is not None:
            step.correct_by(weight.correction(step.totals[ITEMS], self._group.size))

    def _sum_up(self, steps: list[Step]) -> None:
        """Packs all that the features need from the other ranks into one all-reduce."""
        parts: list[Tensor] = []
        for step in steps:
            self._measure_locally(step)
            parts += [step.packed, *step.vectors.values()] if step.packed is not None else step.vectors.values()
        if not parts:
            return
        if len(parts) == 1 and parts[0] is steps[0].packed:  # Stacking has made a copy, which may be summed in place.
            if self._group.size > 1:
                self._group.sum_(parts[0])
            return
        totals = iter(self._group.sum_(torch.cat(parts)).split([len(part) for part in parts]))
        for step in steps:
            step.packed = None if step.packed is None else next(totals)
            step.vectors = {key: next(totals) for key in step.vectors}

    def _measure_locally(self, step: Step) -> None:
        group, step.vectors = self._group, {}
        local: dict[str, Tensor] = {}
        scalars: dict[str, Tensor] = {}
        for measure in self._measures:
            local |= measure(step)
        if self._reads_norm and SQUARES not in local:  # A feature may have it from its own pass.
            local[SQUARES] = squared_norm(step.gradients, group)
        if step.local_items is not None and step.local_loss is not None:
            local[ITEMS], local[LOSS] = step.local_items, step.local_items * step.local_loss
        elif self.judged:
            has_a_loss = local[ITEMS] = group.zero_and_one[step.local_loss is not None]
            local[LOSS] = has_a_loss if step.local_loss is None else step.local_loss
        for key, value in local.items():
            if value.dtype is not group.statistics_dtype or value.device != group.device:
                value = value.to(group.device, group.statistics_dtype)
            (step.vectors if value.ndim else scalars)[key] = value
        step.measured, step.packed = list(scalars), torch.stack(list(scalars.values())) if scalars else None


class _StepLoss:
    """The true loss of a step, from what its backward passes were given."""

    def __init__(self) -> None:
        self._waiting: list[LossPart] = []
        self._uncorrected: list[LossWeight] = []
        self._last: Tensor | None = None
        self.parts: list[LossPart] = []
        """What the last result of `take` is made of."""
        self.items: Tensor | None = None
        """How many that is the mean of, if the parts are weighted."""

    def add(self, part: LossPart) -> None:
        self._waiting.append(part)
        if part.weight is not None:
            self._uncorrected.append(part.weight)

    def take_uncorrected(self) -> list[LossWeight]:
        """The weights that the gradients are still to be corrected for. The caller does that."""
        weights, self._uncorrected = self._uncorrected, []
        return weights

    def take(self, *, mean: bool) -> Tensor | None:
        """The mean of the micro-batches, or the sum of a manual step's terms. Optimizers may share one backward."""
        if parts := self._waiting:
            self._last, self.parts, self._waiting = parts[0].value, parts, []
            if weights := [part.weight.items for part in parts if part.weight is not None]:
                counts = torch.stack(weights)
                self.items = counts.sum()
                total = (torch.stack([part.value for part in parts]) * counts).sum()
                self._last = total / self.items.where(self.items != 0, 1)
            elif len(parts) > 1:
                total = torch.stack([part.value for part in parts]).sum()
                self._last = total / len(parts) if mean else total
        return self._last

    def end_batch(self) -> None:
        self._last, self.parts, self.items = None, [], None


def _methods_by_phase(features: Sequence[Phases]) -> dict[str, list[Callable[..., Any]]]:
    """For each phase, the methods of those features that do something in it."""
    by_phase = {}
    for name, default in vars(Phases).items():
        if callable(default):
            methods = (getattr(feature, name) for feature in features)
            by_phase[name] = [method for method in methods if getattr(method, "__func__", None) is not default]
    return by_phase
