"""Moves what a signal causes to a point that all ranks reach together, with all state whole.

Lightning saves, and starts collectives, inside its signal handlers, wherever each rank happens to be. Here a handler
only notes a request. The ranks agree on it once a step and before each evaluation batch.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Phases, Run, Step, slurm
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import group_of
from lightning_ballast.signals import Handler, handled_by
from lightning_ballast.strategy import Group

Requests = dict[str, list[int]]
"""Each reason to stop, such as a signal's name, with the ranks that have it."""
_KEY = "ballast/stop_requests"
_PLACES = ("batch", "end of a loader", "end")
"""Where in an evaluation a rank asks."""


class SafePoints(Phases):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._connector: Any = trainer._signal_connector
        self.respond: Callable[[Requests], None] = self.respond_as_lightning_would
        """It is called on all ranks together."""
        self.before_asking: Callable[[], None] = lambda: None
        """It may make a request."""
        self._own_requests: set[str] = set()
        self._is_agreed = self._evaluate_in_step = False
        self._carrier: Step | None = None
        """The step whose all-reduce has carried the question."""

    def request(self, reason: str) -> None:
        """It is safe to call in a signal handler."""
        self._own_requests.add(reason)

    @property
    def is_training_over(self) -> bool:
        return self._trainer.training and self._trainer.fit_loop.done

    @property
    def is_in_a_trial(self) -> bool:
        """The Tuner takes the callbacks out while it runs."""
        return self._run.features[0] not in self._trainer.callbacks

    @property
    def requeue_signal(self) -> signal.Signals | None:
        """That of Lightning's `SLURMEnvironment`, if there is one."""
        number = getattr(self._environment, "requeue_signal", None)
        return None if number is None else signal.Signals(number)

    @property
    def allows_requeue(self) -> bool:
        return getattr(self._environment, "auto_requeue", True)

    @property
    def lightnings_signals(self) -> list[str]:
        """Those for which Lightning sets a handler, even over one that was set in C."""
        requeue = self.requeue_signal
        return ["SIGTERM", requeue.name] if requeue is not None and self.allows_requeue else ["SIGTERM"]

    def let_ranks_exit_apart(self) -> None:
        """Lightning's launcher would kill rank 0 within seconds of another rank's exit with a code other than 0."""
        threads: list[Any] = threading.enumerate()
        for thread in threads:
            if is_a(thread, "_ChildProcessObserver"):
                thread._child_processes = []

    @contextmanager
    def catching(self, number: signal.Signals, handler: Handler) -> Iterator[None]:
        """The handler is in effect from now on, and not only once Lightning has loaded its checkpoint."""
        with handled_by(handler, number), ExitStack() as afterwards:
            # After an exception, Lightning would later put this handler back.
            afterwards.callback(lambda: self._connector._original_handlers.pop(number, None))
            if number == signal.SIGTERM and is_a(self._trainer.strategy.launcher, "_MultiProcessingLauncher"):
                # The parent of spawned ranks has no handler, and torch has them interrupted with SIGINT when it dies.
                set_signal_for_the_parents_death = vars(torch.multiprocessing)["_prctl_pr_set_pdeathsig"]
                set_signal_for_the_parents_death(signal.SIGTERM)
                afterwards.callback(set_signal_for_the_parents_death, signal.SIGINT)
            yield

    def take_requests(self) -> Requests:
        """Call it on all ranks. It gives the requests that have come since the last call."""
        own, self._own_requests = self._own_requests, set()
        requests: Requests = {}
        for rank, reasons in enumerate(self._group.gather_objects(sorted(own))):
            for reason in reasons:
                requests.setdefault(reason, []).append(rank)
        return requests

    def respond_as_lightning_would(self, requests: Requests) -> None:
        connector, trainer = self._connector, self._trainer
        if requests.keys() > {"SIGTERM"}:  # Lightning would requeue a job that was cancelled since the warning.
            trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
            if self._group.rank == 0:
                slurm.requeue(after_sigterm=True)
            self._group.wait_for_all()
        elif "SIGTERM" not in requests:
            type(connector)._slurm_sigusr_handler_fn(connector, self.requeue_signal, None)
        if "SIGTERM" in requests:
            connector.received_sigterm = True
            package = type(connector).__module__.partition(".trainer.")[0]
            raise import_module(f"{package}.utilities.exceptions").SIGTERMException

    def in_effect(self, run: Run) -> AbstractContextManager[None]:
        """Enter it last in the `setup` hook, so that all other patches have done their work at a safe point."""
        self._run = run
        subscribers: patches.Subscribers = {
            patches.SIGTERM: lambda *_: self.request("SIGTERM"),
            patches.REQUEUE_SIGNAL: self._note_requeue,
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

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        return {_KEY: self._group.zero_and_one[self._has_request()]} if self._rides_on_steps else {}

    @override
    def after_update(self, step: Step) -> None:
        if self._rides_on_steps:
            self._carrier = step

    @property
    def _environment(self) -> Any:
        return self._trainer._accelerator_connector.cluster_environment

    @cached_property
    def _group(self) -> Group:
        return group_of(self._trainer)

    @cached_property
    def _rides_on_steps(self) -> bool:
        phases = self._run.phases.values()
        return self._group.size > 1 and any(each.reads_norm or each.judges or each.always_measures for each in phases)

    def _has_request(self) -> bool:
        self.before_asking()
        return bool(self._own_requests)

    def _after_batch(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        loop, carrier, self._carrier = self._trainer.fit_loop.epoch_loop, self._carrier, None
        # Where asking takes no collective, it is cheaper than finding out whether this is the moment to ask.
        if carrier is not None or self._group.size == self._trainer.accumulate_grad_batches == 1:
            is_requested = self._has_request() if carrier is None else carrier.numbers[_KEY] > 0
            if not (is_requested or self._is_agreed):
                return
        if loop._should_accumulate() or loop.done:  # An epoch's own end comes first.
            return
        self._is_agreed |= self._group.any([self._has_request()])[0] if carrier is None else carrier.numbers[_KEY] > 0
        self._respond_if_agreed()

    def _after_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._is_agreed |= self._group.any([self._has_request()])[0]
        self._respond_if_agreed()

    def _evaluate(self, stock: Callable[[], Any]) -> Any:
        trainer = self._trainer
        # With an interval in seconds, each rank goes by its own clock, and so may validate after another step.
        is_by_the_clock = trainer.state.fn == "fit" and getattr(trainer, "_val_check_time_interval", None) is not None
        self._evaluate_in_step = not (trainer.sanity_checking or (is_by_the_clock and self._group.size > 1))
        results = stock()
        self._ask_at("end")  # A rank with no batches has come by none of the places.
        return results

    def _before_evaluation_batch(self, stock: Callable[..., None], *args: Any) -> None:
        self._ask_at("batch")
        if self._evaluate_in_step:
            self._respond_if_agreed()
        stock(*args)

    def _ask_before(self, place: str, stock: Callable[[], Any]) -> Any:
        self._ask_at(place)
        return stock()

    def _ask_at(self, place: str) -> None:
        """The ranks may have different numbers of batches. Once they are in different places, all stop asking."""
        if self._evaluate_in_step:
            is_requested, *occupied = self._group.any([self._has_request(), *(place == each for each in _PLACES)])
            self._is_agreed |= is_requested
            self._evaluate_in_step = sum(occupied) == 1 and place != "end"

    def _respond_if_agreed(self) -> None:
        if self._is_agreed:
            self._is_agreed, self._carrier = False, None
            self.respond(self.take_requests())

    def _note_requeue(self, _: Any, number: int, frame: Any) -> None:
        self.request(signal.Signals(number).name)
