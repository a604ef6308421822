"""Opens and closes the blocks of `core/step.py` from Lightning's hooks, which come one at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.checkpoint.marks import check_finished
from lightning_ballast.core import Batch, Feature, Run
from lightning_ballast.loops.lightning import wrapping
from lightning_ballast.loops.lightning.adapters import check_strategy
from lightning_ballast.loops.lightning.evaluation import Evaluations
from lightning_ballast.loops.lightning.full_checkpoints import refusing_scrambled_loads
from lightning_ballast.loops.lightning.host import TrainerHost
from lightning_ballast.loops.lightning.raw_steps import RawSteps
from lightning_ballast.loops.lightning.saves import take_part_in_saves
from lightning_ballast.loops.lightning.versions import mending_checkpoints
from lightning_ballast.patching import intercepted
from lightning_ballast.signals import uninterrupted


class _Block:
    """A `with` block that one hook enters and another leaves."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.subject: Any = None
        """What the open block is about, or None."""

    def enter(self, block: Any, subject: Any = None) -> None:
        """A block that is still open is dropped, and what stands at its end never runs."""
        self.drop()
        entered = self._stack.enter_context(block)
        self.subject = entered if subject is None else subject

    def leave(self) -> None:
        self.subject = None
        self._stack.close()

    def drop(self) -> None:
        """Leaves the block as an exception would, which skips all that stands after its `yield`."""
        self.subject = None
        self._stack.__exit__(InterruptedError, InterruptedError(), None)


class Driver:
    """It lives for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, features: Sequence[Feature], leader: Feature) -> None:
        """`leader` is the one callback whose hooks drive the run."""
        check_strategy(trainer)
        self.leader = leader
        self.trainer, self.host = trainer, TrainerHost(trainer)
        self.run = Run(self.host, features, self._finish_batch_if_it_has_run)
        self._evaluations = Evaluations(trainer, self.run, self.start)
        self._batch, self._backward, self._update = _Block(), _Block(), _Block()
        self._signals = _Block()
        """It holds signals back from a batch's first update to its end, where all state belongs together again."""
        self._wrapping = ExitStack()
        self._freezes = any(feature.freezes for feature in features)
        self._has_gradients = False

    def setup(self) -> None:
        trainer, run = self.trainer, self.run
        run.cleanup.enter_context(mending_checkpoints(trainer, run.features))
        run.cleanup.enter_context(refusing_scrambled_loads(trainer))
        take_part_in_saves(trainer)
        run.prepare()
        if self.host.trains and self._freezes:  # It ends early, so no other patch of the same method may lie on top.
            run.cleanup.enter_context(self._wrapping)
            self._wrapping.enter_context(wrapping.leaving_out(trainer, run))
        run.cleanup.enter_context(self.host.safe_points.in_effect(run))
        run.phases_of_the_host.append(self.host.safe_points)
        self._evaluations.take_part()

    def start_fit(self) -> None:
        """FSDP and DeepSpeed next load a checkpoint, which has no optimizer state for what never trains."""
        self._wrapping.close()
        if self._freezes:
            wrapping.switch_off_never_trained(self.trainer, self.run)

    def see_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (path := self.host.resumed_from) is not None:
            self.run.loading_from = Path(path)
            with self.host.group.failing_together():
                check_finished(Path(path))
        for feature in self.run.features:
            feature.see_checkpoint(self.run, checkpoint)

    def start(self) -> None:
        """Call it when a loop starts: only then is the checkpoint loaded on every engine."""
        if not self.run.started and self.host.trains:
            self.run.cleanup.enter_context(self._patching_the_step())
        self.run.start()

    @cached_property
    def _raw_steps(self) -> RawSteps:
        return RawSteps(self.run)

    def start_batch(self, data: Any) -> None:
        self.host.sections.enter("other")
        self._batch.enter(self.run.steps.batch(data, failed=lambda: self.run.failed))
        self.host.sections.enter("forward")

    def before_backward(self, loss: Tensor) -> None:
        self.host.sections.enter("backward")
        self._has_gradients = True
        self.start()
        self._raw_steps.by_hand.before_backward()
        self._backward.enter(self.run.steps.backward(loss))

    def after_backward(self) -> None:
        self._backward.leave()
        self._return_to_caller()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Under DeepSpeed this comes for every micro-batch. L-BFGS comes several times, and the last one counts."""
        self.host.sections.enter("optimizer")
        self.start()
        self._raw_steps.announce()
        if not self.run.adapter.at_boundary():
            return
        if self._batch.subject is not None and self._signals.subject is None:
            self._signals.enter(uninterrupted(), optimizer)
        if self._has_gradients or self.host.steps_by_hand:
            self._has_gradients = False
            self._update.enter(self.run.steps.update(optimizer), optimizer)
        elif isinstance(batch := self._batch.subject, Batch):  # `training_step` has returned None.
            batch.accumulates = False

    def end_batch(self) -> None:
        if self._batch.subject is not None:
            self.host.sections.enter("other")
            try:
                self._batch.leave()
            finally:
                self._signals.leave()

    def end(self, error: BaseException | None = None) -> None:
        self.run.failed, self.run.error = error is not None, error
        with ExitStack() as afterwards:
            afterwards.callback(self._signals.leave)
            afterwards.callback(self.run.end)
            afterwards.callback(self._evaluations.close)
            for block in (self._batch, self._backward, self._update):
                afterwards.callback(block.drop)
            # An earlier callback may have raised at the end of a batch, and a checkpoint may follow.
            self._finish_batch_if_it_has_run()

    def _finish_batch_if_it_has_run(self) -> None:
        progress: Any = self.trainer.fit_loop.epoch_loop.batch_progress.current
        if progress.processed == progress.ready:
            self.end_batch()

    @contextmanager
    def _patching_the_step(self) -> Iterator[None]:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        optimization = loop.manual_optimization if self.host.steps_by_hand else loop.automatic_optimization
        with ExitStack() as patches:
            patches.enter_context(intercepted(optimization, "run", self._around_training_step))
            patches.enter_context(intercepted(trainer.strategy, "optimizer_step", self._around_optimizer_step))
            yield

    def _around_training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lightning's next hook is `on_train_batch_end`, where another callback may come first and save."""
        if self._batch.subject is None:
            return training_step(*args, **kwargs)
        with self._raw_steps.training_step(), self.run.steps.undoing_bad_steps():
            return training_step(*args, **kwargs)

    def _around_optimizer_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Lightning has no hook between the step and the schedulers."""
        with self._raw_steps.lightning_steps(optimizer), self.run.adapter.updates.controlling(optimizer):
            result = step(optimizer, *args, **kwargs)
        self._update.leave()
        self._return_to_caller()
        return result

    def _return_to_caller(self) -> None:
        self.host.sections.enter("forward" if self.host.steps_by_hand else "other")
