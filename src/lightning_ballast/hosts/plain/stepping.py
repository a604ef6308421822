"""The steps of a `Loop`'s run, and the safe point between two of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ballast.core import Run
from lightning_ballast.core.doubt import Doubt
from lightning_ballast.core.stopping import Stopping
from lightning_ballast.core.unseen_steps import trains_the_model
from lightning_ballast.errors import BallastError, ConfigurationError
from lightning_ballast.hosts.plain.host import LoopHost
from lightning_ballast.hosts.plain.planning import LoopAccumulation
from lightning_ballast.shardwise.gradients import divide_
from lightning_ballast.signals import uninterrupted
from lightning_ballast.strategy.optimizers import with_wrapped
from lightning_ballast.strategy.patches import before_each_call


class Stepping:
    """Makes the calls of `TrainingSteps` around the user's forward and backward."""

    def __init__(self, run: Run, host: LoopHost, given_optimizers: Sequence[Optimizer], fabric: Any) -> None:
        """The `given_optimizers` are the host's, with Fabric's wrappers."""
        self._run, self._host, self._given_optimizers, self._fabric = run, host, given_optimizers, fabric
        self._backwards, self._accumulation = 0, run.use(LoopAccumulation)
        self._is_updating = self._has_just_stepped = False
        self._watched_calls = run.cleanup.enter_context(ExitStack())
        run.cleanup.callback(register_optimizer_step_pre_hook(self._refuse_unannounced_step).remove)

    @contextmanager
    def step(self) -> Iterator[None]:
        run, host, steps = self._run, self._host, self._run.steps
        with ExitStack() as afterwards, _noticing_interruptions(run.doubt):
            self._watched_calls.close()
            afterwards.callback(self.watch_for_evaluations)
            afterwards.callback(host.activity.enter, "between steps")
            batch = self._batch = steps.begin_batch()
            with self._inside_a_step():
                yield
                if self._has_gradients():
                    afterwards.enter_context(uninterrupted())
                    run.doubt.is_half_changed = True
                    self._update()
            batch.accumulates = False
            host.step += 1
            self._has_just_stepped = True
            steps.undo_bad_steps()
            steps.end_batch()
            # The update has seeded all ranks alike, and the user's code may draw each rank's own data next.
            run.seeds.enter("after step", host.step, host.data_share[0])

    def backward(self, loss: Tensor) -> None:
        steps, scaler = self._run.steps, self._host.scaler
        self._batch.weight = self._accumulation.take_weight()
        steps.begin_backward(loss)
        with steps.weighted(loss) as weighted:
            if self._fabric is not None:
                self._fabric.backward(weighted)
            else:
                (weighted if scaler is None else scaler.scale(weighted)).backward()
        steps.end_backward()
        self._host.activity.enter("forward")  # Another micro-batch may follow.
        self._backwards += 1

    def pass_the_safe_point(self) -> None:
        """Acts on a request to stop, where the next step's work begins: at its first fetch, or else at the step.

        By then the user has stepped the scheduler and validated. There is just one such point between two steps, so
        that the ranks meet even if their epochs differ in length.
        """
        if self._has_just_stepped and not self._host.in_step:
            self._has_just_stepped = False
            if (stopping := self._run.use(Stopping)).is_in_use:
                stopping.after_a_step()

    def watch_for_evaluations(self) -> None:
        """Lasts until the next step, in which the model runs as it would without Ballast."""
        host = self._host
        for model in {host.model, host.module} if host.activity.subscribers and host.run is self._run else ():
            self._watched_calls.enter_context(before_each_call(model, self.note_evaluation))

    def note_evaluation(self) -> None:
        """Announces a call of the model between two steps, which is progress and no part of a step's time."""
        if self._host.activity.current in ("start-up", "between steps", "evaluation"):
            self._host.activity.enter("evaluation")

    @contextmanager
    def _inside_a_step(self) -> Iterator[None]:
        """Leaves nothing of this step to the next, since the user may catch an exception and go on."""
        self._host.in_step, self._backwards = True, 0
        try:
            yield
        except BaseException:
            self._run.steps.abandon()
            raise
        finally:
            self._host.in_step = False
            for optimizer in self._host.optimizers:
                optimizer.zero_grad()

    def _has_gradients(self) -> bool:
        if self._backwards:
            return True
        if any(parameter.grad is not None and parameter.grad.any() for parameter in self._host.module.parameters()):
            raise ConfigurationError(
                "The step has gradients that did not come from `loop.backward`. Call `loop.backward(loss)` in place "
                "of `loss.backward()`."
            )
        return False

    def _update(self) -> None:
        run, host = self._run, self._host
        host.activity.enter("optimizer")
        self._finish_gradients()
        for given, optimizer in zip(self._given_optimizers, host.optimizers, strict=True):
            run.steps.begin_update(optimizer)
            with run.adapter.updates.controlling(optimizer):
                self._step_optimizer(given, optimizer)
            run.steps.end_update()
        if host.scaler is not None:
            host.scaler.update()

    @torch.no_grad()
    def _finish_gradients(self) -> None:
        """Takes the loss scale off, and turns the sum over the micro-batches into their mean."""
        adapter = self._run.adapter
        for optimizer in self._host.optimizers:
            adapter.unscale(optimizer)
            if self._backwards > 1 and not self._accumulation.is_planned:  # Otherwise the core does that.
                divide_(adapter.gradients(optimizer), self._backwards)

    def _step_optimizer(self, given: Optimizer, optimizer: Optimizer) -> None:
        """Steps. `given` may be Fabric's wrapper of `optimizer`, which would update the scaler each time."""
        self._is_updating = True
        try:
            if self._host.scaler is None:
                given.step()
            else:
                self._host.scaler.step(optimizer)
        finally:
            self._is_updating = False

    def _refuse_unannounced_step(self, optimizer: Optimizer, *_: Any) -> None:
        run, host = self._run, self._host
        if self._is_updating or host.run is not run or not run.started:
            return
        is_own = any(optimizer in with_wrapped(own) for own in host.optimizers)
        trains = host.in_step and trains_the_model(optimizer, run.adapter)
        if is_own or (trains and run.acting_on_steps()):
            raise ConfigurationError(
                f"{type(optimizer).__name__}.step() was called where no callback can see it. Remove the call: the end "
                "of `loop.step()` steps the optimizer."
            )
        if trains:
            run.foreign_optimizers.note_step(optimizer, host.step)


@contextmanager
def _noticing_interruptions(doubt: Doubt) -> Iterator[None]:
    """Leaves the state marked as half changed after an exception, unless a callback has given up with all in order."""
    try:
        yield
    except BallastError:
        doubt.is_half_changed = False
        raise
    doubt.is_half_changed = False
