"""Runs Ballast's callbacks in a training loop that has no Trainer."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import Self

from lightning_ballast import arguments, log
from lightning_ballast.checkpoint.staged_save import StagedSave
from lightning_ballast.core import Restarting, Run, Saving
from lightning_ballast.core.activity import Activity
from lightning_ballast.core.background_saves import BackgroundSaves
from lightning_ballast.core.doubt import Doubt
from lightning_ballast.core.rates import base_rates
from lightning_ballast.core.saves import Saves
from lightning_ballast.core.step import TrainingSteps
from lightning_ballast.core.stopping import Stopping
from lightning_ballast.core.unseen_steps import trains_the_model
from lightning_ballast.errors import BallastError, ConfigurationError
from lightning_ballast.hosts.lightning import LightningHooks
from lightning_ballast.hosts.lightning.safe_points import LightningStopping
from lightning_ballast.hosts.plain import saving, user_state
from lightning_ballast.hosts.plain.host import LoopHost, MetricSink, check_fabric, checked_callbacks, checked_optimizers
from lightning_ballast.locations import locate
from lightning_ballast.shardwise.gradients import divide_
from lightning_ballast.signals import uninterrupted
from lightning_ballast.state import Tallies
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.optimizers import with_wrapped
from lightning_ballast.strategy.patches import before_each_call

_Batch = TypeVar("_Batch")


class Loop:
    """Gives your own loop the callbacks that a Trainer would: on one device, under DDP, FSDP1 or FSDP2, or in Fabric.

    Args:
        model: The model as you call it, with its DDP, FSDP, Fabric or `torch.compile` wrapper.
        optimizer: One optimizer, or a list of them. Each steps at the end of every step.
        callbacks: Ballast's callbacks, in any order.
        scaler: The `GradScaler` of a run in float16. The loop scales, unscales and updates it.
        fabric: The Fabric that has set the model up. Its scaler and its loggers are used.
        state: More things to save and load, by name, such as a scheduler. Each needs `state_dict` and
            `load_state_dict`. Each rank gets its own values back.
        max_steps: The planned length, for the callbacks that need it. The loop does not stop by itself.
        log: It is called on rank 0 with a dict of metrics and the step.
        log_every_n_steps: How often `log` gets the metrics of an ordinary step. Incidents reach it at once.
        log_folder: Where the incident file goes. By default that is Fabric's log folder, or the working directory.

    Raises:
        UnsupportedError: A callback needs a Trainer, or the engine is one that a `Loop` cannot run.
        ConfigurationError: An argument is wrong.

    Examples:
        >>> import torch
        >>> import lightning_ballast as lb
        >>> model, ema = torch.nn.Linear(1, 1), lb.EMA()
        >>> with lb.Loop(model, torch.optim.SGD(model.parameters()), [ema]) as loop, loop.step():
        ...     loop.backward(model(torch.ones(1)).sum())
        >>> ema.num_updates
        1
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        callbacks: Sequence[LightningHooks] = (),
        *,
        scaler: GradScaler | None = None,
        fabric: Any = None,
        state: Mapping[str, Any] | None = None,
        max_steps: arguments.Count | None = None,
        log: MetricSink | None = None,
        log_every_n_steps: arguments.Count = 50,
        log_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self._optimizers = arguments.as_list(optimizer)
        self._state = user_state.checked(state or {})
        self._fabric = fabric
        check_fabric(model, fabric, scaler)
        if fabric is not None:
            scaler = getattr(fabric.strategy.precision, "scaler", None)
            log = log or (lambda metrics, step: fabric.log_dict(metrics, step))
            log_folder = log_folder or (fabric.loggers[0].log_dir if fabric.loggers else None)
        self._host = LoopHost(
            model,
            checked_optimizers(self._optimizers),
            scaler if scaler is not None and scaler.is_enabled() else None,
            str(log_folder or Path.cwd()),
            arguments.function("log", log),
            arguments.whole_number("log_every_n_steps", log_every_n_steps, at_least=1),
            math.inf if max_steps is None else arguments.whole_number("max_steps", max_steps, at_least=1),
        )
        self._callbacks = checked_callbacks(arguments.as_list(callbacks))
        self._configured_rates = base_rates(self._host.optimizers)
        self._run: Run | None = None
        self._backwards = 0
        self._last_saves: Saves | None = None
        self._is_stepping = False
        self._sees_batches = self._has_just_stepped = False
        self._thread, self._watched_calls = threading.get_ident(), ExitStack()

    @property
    def global_step(self) -> int:
        """The steps so far, skipped ones included. `load` restores it."""
        return self._host.step

    @property
    def metrics(self) -> dict[str, Tensor | float]:
        """The latest value of each metric. Reading one that is a tensor makes the host wait for the device."""
        return self._host.metrics

    def __enter__(self) -> Self:
        if busy := [type(callback).__name__ for callback in self._callbacks if callback._run is not None]:
            raise ConfigurationError(f"{busy[0]} is in use in another run. End that, or give this loop its own.")
        self._host.resumed_from, self._thread = None, threading.get_ident()
        earlier = self._last_saves
        with self._starting_a_run() as run:
            if earlier is not None:
                run.notes.lineage = earlier.notes.lineage.again()
                run.doubt.is_half_changed = earlier.doubt.is_half_changed
            if (starter := run.use(Restarting).starter) is not None and (path := starter.choose(None, None)):
                with starter.loading():
                    saving.LoopLoad(locate(path), run, self._host, self._state).load_into(run)
                run.doubt.is_half_changed = False
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        try:
            if kind is None and self._run is not None:
                self._host.activity.enter("training end")
                if self._host.group.is_alive:
                    self.stop_if_requested()
                self._run.end_training()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._end_run(error)

    def batches(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        """Gives the batches of one pass over your training data, and so tells the loop where a step's work begins.

        `Preemption` then stops before the next batch is fetched, `StepTimer` reports the wait for data and the
        samples, and `Watchdog` watches the loader as a part of the step.

        Args:
            loader: Any iterable, such as a `DataLoader` or a `range`. Put this call around all else that reads ahead.

        Raises:
            Preempted: `Preemption` has saved a checkpoint, on all ranks.
            ConfigurationError: The batches are read in another thread than the loop's.
        """
        self._sees_batches = True
        return self._fetching(loader)

    def stop_if_requested(self) -> None:
        """Gives `Preemption` one more place to stop at, as in a long validation. Call it on all ranks, between steps.

        A resume goes on with the next step, so whatever your code would still have done before that one is left out.

        Raises:
            Preempted: `Preemption` has saved a checkpoint, on all ranks.
        """
        if (stopping := self._between_steps("stop_if_requested").use(Stopping)).is_in_use:
            stopping.safe_point()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run the forward and `backward` inside it. Its end judges, clips, steps, zeroes the gradients and averages.

        Raises:
            NonFiniteError, DivergenceError, UnusedParametersError: A callback has given up, on all ranks.
            Preempted: `Preemption` has saved a checkpoint in place of this step, on all ranks.
            ConfigurationError: The block has run a backward, or stepped an optimizer, by itself.
        """
        run = self._between_steps("step")
        host, steps = self._host, run.steps
        self._check_state_can_be_whole(run)
        self._pass_the_safe_point(run)
        with ExitStack() as afterwards, _noticing_interruptions(run.doubt):
            self._watched_calls.close()
            afterwards.callback(self._watch_for_evaluations)
            afterwards.callback(host.activity.enter, "between steps")
            batch = steps.begin_batch()
            with self._inside_a_step(steps):
                yield
                if self._has_gradients():
                    afterwards.enter_context(uninterrupted())
                    run.doubt.is_half_changed = True
                    host.activity.enter("optimizer")
                    self._finish_gradients(run.adapter)
                    for given, optimizer in zip(self._optimizers, host.optimizers, strict=True):
                        steps.begin_update(optimizer)
                        with run.adapter.updates.controlling(optimizer):
                            self._step_optimizer(given, optimizer)
                        steps.end_update()
                    if host.scaler is not None:
                        host.scaler.update()
            batch.accumulates = False
            host.step += 1
            self._has_just_stepped = True
            steps.undo_bad_steps()
            steps.end_batch()

    def backward(self, loss: Tensor) -> None:
        """Call it once for each micro-batch, with that one's own mean `loss`. The step takes the mean over them.

        Raises:
            ConfigurationError: It was called outside `step`.
        """
        if self._run is None or not self._host.in_step:
            raise ConfigurationError("`loop.backward` was called outside a step. Put it inside `with loop.step():`.")
        scaler = self._host.scaler
        self._run.steps.begin_backward(loss)
        if self._fabric is not None:
            self._fabric.backward(loss)
        else:
            (loss if scaler is None else scaler.scale(loss)).backward()
        self._run.steps.end_backward()
        self._host.activity.enter("forward")  # Another micro-batch may follow.
        self._backwards += 1

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model, the optimizers, the callbacks and `state`. Call it between steps, on all ranks.

        Args:
            folder: A path or URL that all ranks share.

        Raises:
            CheckpointError: An update was interrupted, or some state could not be loaded again.
            StorageError: The folder cannot be written.
            UnsupportedError: An optimizer's state has a shape that cannot be mapped to its sharded parameter.
        """
        run = self._between_steps("save")
        run.saves.check_state_is_whole()
        self._host.run_save(partial(saving.save, run, self._host, self._state, arguments.location("folder", folder)))

    def load(self, folder: str | os.PathLike[str] | None) -> None:
        """Goes on from what `save` or a Trainer wrote, with any engine and number of ranks. Call it on all ranks.

        With None, which `latest_checkpoint` gives before the first save, it does nothing. With `Checkpoints`, a
        load before the first step names a starting point, which a restart passes over.

        Args:
            folder: The path or URL of a checkpoint's folder or file, or None.

        Raises:
            CheckpointError: The folder is damaged, or was saved for another model or optimizer, or has `state` that
                differs between another number of ranks. Nothing changes.
        """
        run = self._between_steps("load")
        if folder is None:
            return
        path, starter = arguments.location("folder", folder), run.use(Restarting).starter
        if starter is not None and self._host.step == self._host.run_start["step"]:
            path = locate(starter.choose(str(path), None))
            if str(path) == self._host.resumed_from:
                return
        saved = saving.LoopLoad(path, run, self._host, self._state)
        stopping = run.use(Stopping)
        self._end_run()
        with self._starting_a_run() as run:
            run.use(Stopping).own_requests.update(stopping.own_requests)
            saved.load_into(run)

    def _stage(self, folder: str, staged: StagedSave) -> bool:
        run = self._between_steps("save")
        run.saves.check_state_is_whole()
        self._host.run_save(partial(saving.stage, run, self._host, self._state, locate(folder), staged))
        return True

    @contextmanager
    def _starting_a_run(self) -> Iterator[Run]:
        """Prepares a new run, and starts it after the block, which may load a checkpoint."""
        host, fabric = self._host, self._fabric
        run = self._run = Run(host, self._callbacks)
        run.tallies = Tallies(host.module, holders=[self._state])
        self._last_saves = run.saves
        stopping = Stopping(run) if fabric is None else LightningStopping(run, fabric._connector.cluster_environment)
        background = BackgroundSaves(run, self._stage)
        host.activity, host.capabilities = Activity(), (Saving(self.save, background.start), stopping, Restarting())
        self._has_just_stepped = False
        run.notes.configured_rates = [self._configured_rates]
        try:
            run.cleanup.enter_context(log.as_rank(self._host.group.rank))
            run.prepare()
            if stopping.is_in_use:
                run.phases_of_the_host.append(stopping)
            run.cleanup.callback(self._watched_calls.close)
            run.cleanup.callback(register_optimizer_step_pre_hook(self._refuse_unannounced_step).remove)
            yield run
            run.flags.freeze_only(run.adapter, run.never_trained(run.adapter))
            run.start()
            self._watch_for_evaluations()
        except BaseException as error:
            self._end_run(error)
            raise

    def _end_run(self, error: BaseException | None = None) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.failed, run.error = error is not None, error
            with ExitStack() as afterwards:
                afterwards.callback(run.end)
                if run.flags.switched_off:  # The user goes on with this wrapper, so it must learn of the thaw.
                    run.flags.freeze_only(run.adapter, frozenset())

    def _open_run(self, method: str) -> Run:
        if self._run is None:
            raise ConfigurationError(f"`loop.{method}` needs an open loop. Use `with lb.Loop(...) as loop:`.")
        return self._run

    def _between_steps(self, method: str) -> Run:
        run = self._open_run(method)
        if self._host.in_step:
            raise ConfigurationError(f"`loop.{method}` was called inside `loop.step()`. Call it between two steps.")
        return run

    def _fetching(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        host, iterator = self._host, None
        if not (torch.is_grad_enabled() or host.module.training):  # This is validation data, and no step follows.
            self._note_evaluation()
            for batch in loader:
                yield batch
                self._note_evaluation()
            return
        while True:
            run = self._open_run("batches")
            if threading.get_ident() != self._thread:
                raise ConfigurationError(
                    "`loop.batches` is read in another thread than the loop's. Put it around whatever fetches ahead, "
                    "as in `loop.batches(prefetcher(loader))`."
                )
            if not host.in_step:
                self._pass_the_safe_point(run)
                host.activity.enter("between steps")
            try:
                with host.activity.during("data" if iterator is not None else "epoch change"):
                    if iterator is None:
                        host.activity.enter("data")
                        iterator = iter(loader)
                    batch = next(iterator)
            except StopIteration:
                return
            run.steps.see_data(batch)
            yield batch

    def _pass_the_safe_point(self, run: Run) -> None:
        """Acts on a request to stop, where the next step's work begins: at its first fetch, or else at the step.

        By then the user has stepped the scheduler and validated. There is just one such point between two steps, so
        that the ranks meet even if their epochs differ in length.
        """
        if self._has_just_stepped:
            self._has_just_stepped = False
            if (stopping := run.use(Stopping)).is_in_use:
                stopping.after_a_step()

    def _check_state_can_be_whole(self, run: Run) -> None:
        """Refuses `state` that may move before its step, as a loader does. Only a scheduler is known not to."""
        if self._sees_batches or not run.use(Stopping).is_in_use:
            return
        if others := [name for name, value in self._state.items() if not hasattr(value, "optimizer")]:
            raise ConfigurationError(
                f"A save cannot tell when `state[{others[0]!r}]` belongs to the last step, and when to the next. "
                "Show it where a step begins: write `for batch in loop.batches(loader):`, or with no loader "
                "`for step in loop.batches(range(loop.global_step, steps)):`."
            )

    def _watch_for_evaluations(self) -> None:
        """Lasts until the next step, in which the model runs as it would without Ballast."""
        host = self._host
        for model in {host.model, host.module} if host.activity.subscribers and self._run is not None else ():
            self._watched_calls.enter_context(before_each_call(model, self._note_evaluation))

    def _note_evaluation(self) -> None:
        """Announces a call of the model between two steps, which is progress and no part of a step's time."""
        if self._host.activity.current in ("start-up", "between steps", "evaluation"):
            self._host.activity.enter("evaluation")

    @contextmanager
    def _inside_a_step(self, steps: TrainingSteps) -> Iterator[None]:
        """Leaves nothing of this step to the next, since the user may catch an exception and go on."""
        self._host.in_step, self._backwards = True, 0
        try:
            yield
        except BaseException:
            steps.abandon()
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

    def _step_optimizer(self, given: Optimizer, optimizer: Optimizer) -> None:
        """Steps. `given` may be Fabric's wrapper of `optimizer`, which would update the scaler each time."""
        self._is_stepping = True
        try:
            if self._host.scaler is None:
                given.step()
            else:
                self._host.scaler.step(optimizer)
        finally:
            self._is_stepping = False

    def _refuse_unannounced_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_stepping or self._run is None or not self._run.started:
            return
        is_own = any(optimizer in with_wrapped(own) for own in self._host.optimizers)
        trains = self._host.in_step and trains_the_model(optimizer, self._run.adapter)
        if is_own or (trains and self._run.acting_on_steps()):
            raise ConfigurationError(
                f"{type(optimizer).__name__}.step() was called where no callback can see it. Remove the call: the end "
                "of `loop.step()` steps the optimizer."
            )
        if trains:
            self._run.foreign_optimizers.note_step(optimizer, self._host.step)

    @torch.no_grad()
    def _finish_gradients(self, adapter: Adapter) -> None:
        """Takes the loss scale off, and turns the sum over the micro-batches into their mean."""
        for optimizer in self._host.optimizers:
            adapter.unscale(optimizer)
            if self._backwards > 1:
                divide_(adapter.gradients(optimizer), self._backwards)


@contextmanager
def _noticing_interruptions(doubt: Doubt) -> Iterator[None]:
    """Leaves the state marked as half changed after an exception, unless a callback has given up with all in order."""
    try:
        yield
    except BallastError:
        doubt.is_half_changed = False
        raise
    doubt.is_half_changed = False
