"""Turns Lightning's hooks into fixed phases.

`global_step` also counts skipped steps, and under DeepSpeed `on_before_optimizer_step` fires on every micro-batch.
The coordinator asks the adapter what really happened, and tells the participants once.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.patching import intercepted
from lightning_ballast.shardwise.buffers import BufferCopies
from lightning_ballast.shardwise.gradients import squared_norm
from lightning_ballast.step.losses import StepLoss
from lightning_ballast.step.phases import Participant, Section, Step, Verdict
from lightning_ballast.strategy import (
    Adapter,
    adapter_for,
    check_strategy,
    mending_checkpoints,
    refusing_scrambled_loads,
)


class Coordinator:
    """Lives for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, participants: Sequence[Participant]) -> None:
        check_strategy(trainer)
        self.trainer = trainer
        self.participants = participants
        self.fitting = trainer.state.fn == "fit"
        self.adapter: Adapter | None = None
        self.step_is_open = False
        """Whether gradients are being added up for a step that is still to come."""
        self.failed = False
        """Once it is set, the other ranks may be gone."""
        self._judged = any(participant.judges for participant in participants)
        self._reads_norm = self._judged or any(participant.reads_norm for participant in participants)
        self._stepping: tuple[Step, Callable[[bool], bool]] | None = None
        self._applied: list[Step] = []
        self._verdict = Verdict.APPLY
        self._in_batch = False
        self._in_hooks = False
        self._backward_ran = False
        self._cleanup = ExitStack()
        self._cleanup.enter_context(mending_checkpoints(trainer, participants))
        self._cleanup.enter_context(refusing_scrambled_loads(trainer))

    @property
    def automatic(self) -> bool:
        return self.trainer.lightning_module.automatic_optimization

    def start(self) -> Adapter:
        """Call when a loop starts: only then is the checkpoint loaded on every engine."""
        if self.adapter is None:
            self.adapter = adapter_for(self.trainer)
            _ = self.adapter.weights  # listed now, between batches, since that may drop gathered weights
            if self.fitting:
                self._prepare_training(self.adapter)
            for participant in self.participants:
                participant.start_run(self.trainer, self.adapter)
        return self.adapter

    def start_batch(self) -> None:
        self._enter("other")
        for participant in self.participants:
            participant.choose_trainable()
        for participant in self.participants:
            participant.start_batch()
        if self._judged and not self.step_is_open:
            self._buffers.take()
        self._in_batch = self.step_is_open = True
        self._enter("forward")

    def before_backward(self, loss: Tensor) -> None:
        self._enter("backward")
        self._backward_ran = True
        if self._judged:
            self._loss.add(loss, times=self.trainer.accumulate_grad_batches)
        for participant in self.participants:
            participant.before_backward(loss)

    def after_backward(self) -> None:
        self.start().updates.after_backward()
        for participant in self.participants:
            participant.after_backward()
        self._return_to_caller()

    @torch.no_grad()
    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._enter("optimizer")
        adapter = self.start()
        if not adapter.at_boundary():
            return
        self.step_is_open = False
        if self.automatic and not self._backward_ran:  # `training_step` returned None
            return
        self._backward_ran = False
        # L-BFGS comes here several times in one step, and the last time counts.
        step = Step(adapter, optimizer, self._index_of(optimizer), self.trainer.global_step)
        adapter.updates.begin(optimizer)
        self._stepping = step, adapter.watch_step(optimizer)
        self._measure(step)
        step.verdict = self._judge(step)
        if step.verdict is Verdict.APPLY:
            for participant in self.participants:
                participant.before_update(step)
        elif not self._in_hooks:
            adapter.updates.withhold(optimizer)
        vars(step).pop("gradients", None)  # or they would outlive the engine's own references

    @torch.no_grad()
    def end_batch(self) -> None:
        if not self._in_batch:
            return
        self._enter("other")
        applied = self._count_batch()
        if self._verdict is Verdict.ROLL_BACK:
            applied = []
        self._undo()
        for participant in self.participants:
            participant.record()
        for participant in self.participants:
            participant.settle(applied)

    def catch_up(self) -> None:
        """Ends a finished batch for a callback that saves or evaluates before Ballast's hook has had its turn."""
        if self._batch_has_run():
            self.end_batch()

    def end_training(self) -> None:
        for participant in self.participants:
            participant.end_training()

    def end(self, *, failed: bool) -> None:
        self.failed = failed
        with self._cleanup:
            for participant in self.participants:
                self._cleanup.callback(participant.end_run, self.trainer, failed=failed)
            # An earlier callback has raised at the end of a batch, and a checkpoint may follow.
            if failed and self._in_batch and self._batch_has_run():
                self._count_batch()

    def _batch_has_run(self) -> bool:
        progress: Any = self.trainer.fit_loop.epoch_loop.batch_progress.current
        return progress.processed == progress.ready

    @torch.no_grad()
    def _count_batch(self) -> list[Step]:
        self._in_batch = False
        self._close_step()
        self._loss.end_batch()
        applied, self._applied = self._applied, []
        for participant in self.participants:
            participant.undo_writes()
        for participant in self.participants:
            participant.derive(applied)
        for participant in self.participants:
            participant.end_batch(applied)
        return applied

    def _prepare_training(self, adapter: Adapter) -> None:
        adapter.check_training()
        if self._judged and any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.trainer.optimizers):
            raise UnsupportedError(
                "L-BFGS moves the weights several times in one step, so a step cannot be withheld. "
                "Use another optimizer, or remove NonFiniteGuard and SpikeRollback."
            )
        self._loss, self._buffers = StepLoss(adapter), BufferCopies(adapter.buffers.values())
        self._cleanup.callback(adapter.updates.close)
        if any(participant.steers for participant in self.participants):
            adapter.updates.start(resumed=self.trainer.ckpt_path is not None)
        self._cleanup.enter_context(intercepted(self.trainer.strategy, "optimizer_step", self._around_step))
        self._cleanup.enter_context(intercepted(self.trainer.precision_plugin, "_after_closure", self._around_hooks))
        if not self.automatic:
            self._watch_for_bypassed_steps()

    def _around_hooks(self, call_hooks: Callable[..., None], *args: Any) -> None:
        """Withholding takes the gradients away, and the module's hook and the Trainer's clipping expect them."""
        self._in_hooks = True
        try:
            call_hooks(*args)
        finally:
            self._in_hooks = False
        if self._stepping is not None and (step := self._stepping[0]).verdict is not Verdict.APPLY:
            step.adapter.updates.withhold(step.optimizer)

    def _around_step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lightning has no hook between the step and the schedulers."""
        result = optimizer_step(*args, **kwargs)
        with torch.no_grad():
            self._close_step()
            if self.automatic:  # now, so that no other callback sees or saves the bad state
                self._undo()
        self._return_to_caller()
        return result

    def _measure(self, step: Step) -> None:
        group = step.adapter.group
        local = {key: value for member in self.participants for key, value in member.measure(step).items()}
        if self._reads_norm:
            local["squared_norm"] = squared_norm(step.gradients, group)
        if self._judged:
            loss = step.local_loss = self._loss.take(mean=self.automatic)
            local["ranks_with_loss"] = torch.full_like(local["squared_norm"], loss is not None)
            local["loss"] = local["ranks_with_loss"] if loss is None else loss
        if local:
            packed = torch.stack([value.to(group.device, group.statistics_dtype) for value in local.values()])
            step.measured, step.packed = list(local), group.sum_(packed)

    def _judge(self, step: Step) -> Verdict:
        if self._verdict is Verdict.ROLL_BACK:  # another optimizer's step, in a batch that is lost anyway
            return Verdict.SKIP
        verdict = max(participant.judge(step) for participant in self.participants)
        self._verdict = max(self._verdict, verdict)
        return verdict

    def _close_step(self) -> None:
        if self._stepping is None:
            return
        (step, was_applied), self._stepping = self._stepping, None
        applied = step.verdict is Verdict.APPLY and was_applied(self._judged and step.readings.finite)
        step.adapter.updates.finish(step.optimizer, applied=applied)
        for participant in self.participants:
            participant.after_update(step)
        if applied:
            self._applied.append(step)
            for participant in self.participants:
                participant.commit(step)

    def _undo(self) -> None:
        verdict, self._verdict = self._verdict, Verdict.APPLY
        if verdict is Verdict.SKIP:
            self._buffers.put_back()
        elif verdict is Verdict.ROLL_BACK:
            for participant in self.participants:
                participant.roll_back()

    def _enter(self, section: Section) -> None:
        for participant in self.participants:
            participant.enter(section)

    def _return_to_caller(self) -> None:
        self._enter("other" if self.automatic else "forward")

    def _index_of(self, optimizer: Optimizer) -> int:
        for index, known in enumerate(self.trainer.optimizers):
            if known is optimizer:
                return index
        raise UnsupportedError(
            f"A {type(optimizer).__name__} is stepping that is not in `trainer.optimizers`. "
            "Return it from `configure_optimizers`."
        )

    def _watch_for_bypassed_steps(self) -> None:
        """A raw `optimizer.step()` calls no hook of Lightning's, so nothing would ever be clipped or averaged."""

        def check(optimizer: Optimizer, *_: Any) -> None:
            # A step through Lightning has been announced by now: the closure runs inside `step`.
            if self._in_batch and (self._stepping is None or self._stepping[0].optimizer is not optimizer):
                raise UnsupportedError(
                    f"{type(optimizer).__name__}.step() was called past Lightning, where no callback can see it. "
                    "Step the optimizers that `self.optimizers()` returns, without `use_pl_optimizer=False`."
                )

        for optimizer in self.trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):  # wrappers may skip `Optimizer.__init__`
                self._cleanup.callback(optimizer.register_step_post_hook(check).remove)
