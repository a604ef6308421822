"""Runs Ballast's callbacks in a training loop that has no Trainer."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typing_extensions import Self

from lightning_ballast import arguments, log
from lightning_ballast.core import Run
from lightning_ballast.core.rates import base_rates
from lightning_ballast.core.step import TrainingSteps
from lightning_ballast.core.unseen_steps import trains_the_model
from lightning_ballast.errors import BallastError, CheckpointError, ConfigurationError
from lightning_ballast.loops.lightning import LightningHooks
from lightning_ballast.loops.plain import saving, user_state
from lightning_ballast.loops.plain.checks import check_fabric, checked_callbacks, checked_optimizers
from lightning_ballast.loops.plain.host import LoopHost, MetricSink
from lightning_ballast.shardwise.gradients import divide_
from lightning_ballast.signals import uninterrupted
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.optimizers import with_wrapped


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
        self._callbacks = checked_callbacks(arguments.as_list(callbacks), self._host.capabilities)
        self._configured_rates = base_rates(self._host.optimizers)
        self._run: Run | None = None
        self._backwards = 0
        self._is_stepping = self._half_updated = False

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
        self._host.resumed_from = None
        with self._starting_a_run():
            pass
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._run is not None:
                self._run.end_training()
        finally:
            self._end_run(failed=kind is not None)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run the forward and `backward` inside it. Its end judges, clips, steps, zeroes the gradients and averages.

        Raises:
            NonFiniteError, DivergenceError, UnusedParametersError: A callback has given up, on all ranks.
            ConfigurationError: The block has run a backward, or stepped an optimizer, by itself.
        """
        run = self._between_steps("step")
        host, steps = self._host, run.steps
        with ExitStack() as signals, self._noticing_interruptions():
            batch = steps.begin_batch()
            with self._inside_a_step(steps):
                yield
                if self._has_gradients():
                    signals.enter_context(uninterrupted())
                    self._half_updated = True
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
        if self._half_updated:
            raise CheckpointError(
                "The last step was interrupted in the middle of its update, so the weights, the optimizer and the "
                "callbacks may not belong together. Resume from an earlier checkpoint."
            )
        saving.save(run, self._host, self._state, arguments.location("folder", folder))

    def load(self, folder: str | os.PathLike[str] | None) -> None:
        """Goes on from what `save` wrote, with any engine and number of ranks. Call it on all ranks.

        With None, which `latest_checkpoint` gives before the first save, it does nothing.

        Args:
            folder: The path or URL that `save` was given, or None.

        Raises:
            CheckpointError: The folder is damaged, or was saved for another model or optimizer, or has `state` that
                differs between another number of ranks. Nothing changes.
        """
        run = self._between_steps("load")
        if folder is None:
            return
        saved = saving.SavedLoop(arguments.location("folder", folder), run, self._host, self._state)
        self._end_run(failed=False)
        with self._starting_a_run() as run:
            saved.load_into(run)
        self._half_updated = False

    @contextmanager
    def _starting_a_run(self) -> Iterator[Run]:
        """The block may load a checkpoint."""
        run = self._run = Run(self._host, self._callbacks)
        run.notes.configured_rates = [self._configured_rates]
        try:
            run.cleanup.enter_context(log.as_rank(self._host.group.rank))
            run.prepare()
            run.cleanup.callback(register_optimizer_step_pre_hook(self._refuse_unannounced_step).remove)
            yield run
            run.flags.freeze_only(run.adapter, run.never_trained(run.adapter))
            run.start()
        except BaseException:
            self._end_run(failed=True)
            raise

    def _end_run(self, *, failed: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.failed = failed
            with ExitStack() as afterwards:
                afterwards.callback(run.end)
                if run.flags.switched_off:  # The user goes on with this wrapper, so it must learn of the thaw.
                    run.flags.freeze_only(run.adapter, frozenset())

    def _between_steps(self, method: str) -> Run:
        if self._run is None:
            raise ConfigurationError(f"`loop.{method}` needs an open loop. Use `with lb.Loop(...) as loop:`.")
        if self._host.in_step:
            raise ConfigurationError(f"`loop.{method}` was called inside `loop.step()`. Call it between two steps.")
        return self._run

    @contextmanager
    def _noticing_interruptions(self) -> Iterator[None]:
        """A callback that gives up has put all state in order first. Any other exception may come at any moment."""
        try:
            yield
        except BallastError:
            self._half_updated = False
            raise
        self._half_updated = False

    @contextmanager
    def _inside_a_step(self, steps: TrainingSteps) -> Iterator[None]:
        """The user may catch an exception and go on, and the next step must not inherit anything from this one."""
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
        """`given` may be Fabric's wrapper of `optimizer`, which would update the scaler after each optimizer."""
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
