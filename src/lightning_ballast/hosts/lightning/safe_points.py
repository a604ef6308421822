"""A Trainer's safe points, and what Lightning adds to stopping.

Lightning saves, and starts collectives, inside its signal handlers, wherever each rank happens to be. Here a handler
only makes a request. The ranks agree on it once a step and before each evaluation batch.
"""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Run, slurm
from lightning_ballast.core.stopping import Requests, Stopping
from lightning_ballast.hosts.lightning import patches

_PLACES = ("batch", "end of a loader", "end")
"""Where in an evaluation a rank asks."""


class LightningStopping(Stopping):
    """`Stopping` with Lightning's cluster environments and launchers, which Fabric has too."""

    def __init__(self, run: Run, environment: Any) -> None:
        super().__init__(run)
        if (number := getattr(environment, "requeue_signal", None)) is not None:
            self.requeue_signal = signal.Signals(number)
        self.allows_requeue = getattr(environment, "auto_requeue", True)

    @override
    def let_ranks_exit_apart(self) -> None:
        # Lightning's launcher would kill rank 0 within seconds of another rank's exit with a code other than 0.
        threads: list[Any] = threading.enumerate()
        for thread in threads:
            if is_a(thread, "_ChildProcessObserver"):
                thread._child_processes = []


class TrainerStopping(LightningStopping):
    """`Stopping` at a Trainer's safe points, in place of its own signal handlers."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        super().__init__(run, trainer._accelerator_connector.cluster_environment)
        self._trainer: Any = trainer
        self._connector: Any = trainer._signal_connector
        requeue = self.requeue_signal
        self.hosts_signals = ["SIGTERM", requeue.name] if requeue is not None and self.allows_requeue else ["SIGTERM"]
        self._evaluate_in_step = False

    def at_safe_points(self) -> AbstractContextManager[None]:
        """Subscribes. Enter it after the features have, so that they have done their work at a safe point."""
        subscribers: patches.Subscribers = {
            patches.SIGTERM: lambda *_: self.own_requests.add("SIGTERM"),
            patches.REQUEUE_SIGNAL: lambda _, number, frame: self.own_requests.add(signal.Signals(number).name),
            patches.SIGTERM_BROADCAST: lambda _: None,
            patches.AFTER_BATCH: self._after_batch,
            patches.EPOCH_END: self._after_epoch,
            patches.EVALUATION: self._evaluate,
            patches.EVALUATION_BATCH: self._before_evaluation_batch,
            # Both of these reduce what was logged with `sync_dist`, while another rank may have batches left.
            patches.LOADER_END: partial(self._ask_before, "end of a loader"),
            patches.EVALUATION_END: partial(self._ask_before, "end"),
        }
        return patches.subscribed(self._trainer, subscribers if self._trainer.state.fn != "predict" else {})

    @property
    @override
    def is_training_over(self) -> bool:
        return self._trainer.training and self._trainer.fit_loop.done

    @property
    @override
    def is_in_a_trial(self) -> bool:
        # The Tuner takes the callbacks out while it runs.
        return self._run.features[0] not in self._trainer.callbacks

    @override
    @contextmanager
    def catching(self, names: Sequence[str]) -> Iterator[None]:
        with super().catching(names):
            try:
                yield
            finally:
                for name in names:  # After an exception, Lightning would later put our handler back.
                    self._connector._original_handlers.pop(signal.Signals[name], None)

    @override
    def _respond_by_default(self, requests: Requests) -> None:
        """Does what Lightning's own handlers would have done."""
        connector, trainer, group = self._connector, self._trainer, self._run.host.group

        def save_for_the_requeue(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self._run.resolve_doubt()  # Lightning resumes from this one, whatever it holds.
            save(*args, **kwargs)
            self._run.saves.wait()

        if requests.keys() > {"SIGTERM"}:  # Lightning would requeue a job that was cancelled since the warning.
            path = trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)
            save_for_the_requeue(trainer.save_checkpoint, path)
            if group.rank == 0:
                slurm.requeue(after_sigterm=True)
            group.wait_for_all()
        elif "SIGTERM" not in requests:
            with patches.subscribed(trainer, {patches.SAVE: save_for_the_requeue}):
                type(connector)._slurm_sigusr_handler_fn(connector, self.requeue_signal, None)
        if "SIGTERM" in requests:
            self.run_due_handlers()
            connector.received_sigterm = True
            package = type(connector).__module__.partition(".trainer.")[0]
            raise import_module(f"{package}.utilities.exceptions").SIGTERMException

    def _after_batch(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        loop = self._trainer.fit_loop.epoch_loop
        if not (loop._should_accumulate() or loop.done):  # An epoch's own end comes first.
            self.after_a_step()

    def _after_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self.after_a_step(asks_anew=True)

    def _evaluate(self, stock: Callable[[], Any]) -> Any:
        trainer = self._trainer
        # With an interval in seconds, each rank goes by its own clock, and so may validate after another step.
        is_by_the_clock = trainer.state.fn == "fit" and getattr(trainer, "_val_check_time_interval", None) is not None
        self._evaluate_in_step = not (trainer.sanity_checking or (is_by_the_clock and self._run.host.group.size > 1))
        results = stock()
        self._ask_at("end")  # A rank with no batches has come by none of the places.
        return results

    def _before_evaluation_batch(self, stock: Callable[..., None], *args: Any) -> None:
        self._ask_at("batch")
        if self._evaluate_in_step:
            self.respond_if_agreed()
        stock(*args)

    def _ask_before(self, place: str, stock: Callable[[], Any]) -> Any:
        self._ask_at(place)
        return stock()

    def _ask_at(self, place: str) -> None:
        """Asks for requests until the ranks are in different places, as with different numbers of batches."""
        if self._evaluate_in_step:
            occupied = self.ask(*(place == each for each in _PLACES))
            self._evaluate_in_step = sum(occupied) == 1 and place != "end"
