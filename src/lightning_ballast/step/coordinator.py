"""Turns Lightning's hooks into fixed phases.

`global_step` also counts skipped steps, and under DeepSpeed `on_before_optimizer_step` fires on every micro-batch.
The coordinator asks the adapter what really happened, and tells the participants once.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.shardwise.gradients import squared_norm
from lightning_ballast.step.phases import Participant, Step
from lightning_ballast.strategy import Adapter, adapter_for, check_strategy


class Coordinator:
    """Lives for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, participants: Sequence[Participant]) -> None:
        check_strategy(trainer)
        self.trainer = trainer
        self.participants = participants
        self.fitting = trainer.state.fn == "fit"
        self.adapter: Adapter | None = None
        self._open: tuple[Step, Callable[[], bool]] | None = None
        self._applied: list[Step] = []
        self._in_batch = False
        self._backward_ran = False
        self._cleanup = ExitStack()

    def start(self) -> Adapter:
        """Call when a loop starts: only then is the checkpoint loaded on every engine."""
        if self.adapter is None:
            self.adapter = adapter_for(self.trainer)
            _ = self.adapter.weights  # listed now, between batches, since that may drop gathered weights
            if self.fitting:
                self.adapter.check_training()
                self._watch_for_bypassed_steps()
            for participant in self.participants:
                participant.start_run(self.trainer, self.adapter)
        return self.adapter

    def start_batch(self) -> None:
        self._in_batch = True
        for participant in self.participants:
            participant.start_batch()

    def before_backward(self) -> None:
        self._backward_ran = True

    @torch.no_grad()
    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        adapter = self.start()
        if not adapter.at_boundary():
            return
        if self.trainer.lightning_module.automatic_optimization:
            if not self._backward_ran:  # `training_step` returned None
                return
            self._open = None  # L-BFGS comes here several times in one step
        self._close_step()
        step = Step(adapter, optimizer, self._index_of(optimizer))
        self._open = step, adapter.watch_step(optimizer)
        self._backward_ran = False
        self._measure(step)
        for participant in self.participants:
            participant.before_update(step)
        vars(step).pop("gradients", None)  # or they would outlive the engine's own references

    @torch.no_grad()
    def end_batch(self) -> None:
        if not self._in_batch:
            return
        self._in_batch = False
        self._close_step()
        applied, self._applied = self._applied, []
        for participant in self.participants:
            participant.end_batch(applied)

    def catch_up(self) -> None:
        """Ends a finished batch for a callback that saves or evaluates before Ballast's hook has had its turn."""
        progress: Any = self.trainer.fit_loop.epoch_loop.batch_progress.total
        if progress.processed == progress.ready:
            self.end_batch()

    def end(self, *, failed: bool) -> None:
        with self._cleanup:
            for participant in self.participants:
                self._cleanup.callback(participant.end_run, self.trainer, failed=failed)

    def _measure(self, step: Step) -> None:
        group = step.adapter.group
        local = {key: value for member in self.participants for key, value in member.measure(step).items()}
        if any(participant.reads_norm for participant in self.participants):
            local["squared_norm"] = squared_norm(step.gradients, group)
        if local:
            packed = torch.stack([value.to(group.device, group.statistics_dtype) for value in local.values()])
            step.totals = dict(zip(local, group.sum_(packed).unbind(), strict=True))

    def _close_step(self) -> None:
        if self._open is None:
            return
        (step, was_applied), self._open = self._open, None
        if was_applied():
            self._applied.append(step)
            for participant in self.participants:
                participant.commit(step)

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
        if self.trainer.lightning_module.automatic_optimization:
            return

        def check(optimizer: Optimizer, *_: Any) -> None:
            # A step through Lightning has been announced by now: the closure runs inside `step`.
            if self._in_batch and (self._open is None or self._open[0].optimizer is not optimizer):
                raise UnsupportedError(
                    f"{type(optimizer).__name__}.step() was called past Lightning, where no callback can see it. "
                    "Step the optimizers that `self.optimizers()` returns, without `use_pl_optimizer=False`."
                )

        for optimizer in self.trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):  # wrappers may skip `Optimizer.__init__`
                self._cleanup.callback(optimizer.register_step_post_hook(check).remove)
