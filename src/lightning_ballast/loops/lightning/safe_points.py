"""Moves what a signal causes to a point that all ranks reach together, with all state whole.

Lightning saves, and starts collectives, inside its signal handlers, wherever each rank happens to be. Here a handler
only notes a request. The ranks agree on it once a step and before each evaluation batch.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast.core import Phases, Run, Step
from lightning_ballast.loops.lightning.adapters import group_of
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.versions import require

Requests = dict[str, list[int]]
"""Each reason to stop, such as a signal's name, with the ranks that have it."""
_KEY = "ballast/stop_requests"


class SafePoints(Phases):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._connector: Any = trainer._signal_connector
        require(self._connector, "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn", "_original_handlers")
        self.respond: Callable[[Requests], None] = self._respond_as_lightning_would
        """It is called on all ranks together."""
        self.before_asking: Callable[[], None] = lambda: None
        """It may make a request."""
        self._own_requests: set[str] = set()
        self._is_agreed = self._all_still_evaluate = False
        self._carrier: Step | None = None
        """The step whose all-reduce has carried the question."""

    def request(self, reason: str) -> None:
        """It is safe to call in a signal handler."""
        self._own_requests.add(reason)

    @property
    def is_training_over(self) -> bool:
        return self._trainer.training and self._trainer.fit_loop.done

    @property
    def requeue_signal(self) -> signal.Signals:
        """The user may have told Lightning of another one than SIGUSR1."""
        environment = self._trainer._accelerator_connector.cluster_environment
        return signal.Signals(getattr(environment, "requeue_signal", None) or signal.SIGUSR1)

    @contextmanager
    def catching(self, number: signal.Signals) -> Iterator[None]:
        """Makes a signal a request from now on, and not only once Lightning has loaded its checkpoint."""

        def note(*args: Any) -> None:
            self.request(number.name)
            if callable(earlier):
                earlier(*args)

        earlier = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, note)
        try:
            yield
        finally:
            signal.signal(number, earlier)
            if number in self._connector._original_handlers:  # After an exception, Lightning restores these later.
                self._connector._original_handlers[number] = earlier

    @contextmanager
    def in_effect(self, run: Run) -> Iterator[None]:
        """Enter it last in the `setup` hook, so that all other patches have done their work at a safe point."""
        trainer, self._run = self._trainer, run
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (self._connector, "_sigterm_notifier_fn", lambda *_: self.request("SIGTERM")),
            (self._connector, "_slurm_sigusr_handler_fn", self._note_requeue),
            (epoch, "on_advance_end", self._after_batch),
            (fit, "on_advance_end", self._after_epoch),
        ]
        if hasattr(epoch, "_broadcast_sigterm_tensor"):  # It asks rank 0 alone, and the all-reduce replaces it.
            patches.append((epoch, "_broadcast_sigterm_tensor", lambda _: None))
        for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop):
            patches.append((loop, "on_run_start", self._start_evaluation))
            patches.append((loop, "_evaluation_step", self._before_evaluation_batch))
            patches.append((loop, "on_run_end", self._end_evaluation))
        with ExitStack() as stack:
            for patch in patches if trainer.state.fn != "predict" else ():
                stack.enter_context(intercepted(*patch))
            yield

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        return {_KEY: self._no_and_yes[self._has_request()]} if self._rides_on_steps else {}

    @override
    def after_update(self, step: Step) -> None:
        if self._rides_on_steps:
            self._carrier = step

    @cached_property
    def _group(self) -> Group:
        return group_of(self._trainer)

    @cached_property
    def _rides_on_steps(self) -> bool:
        return self._group.size > 1 and any(each.reads_norm or each.judges for each in self._run.phases.values())

    @cached_property
    def _no_and_yes(self) -> tuple[Tensor, ...]:
        return torch.arange(2, device=self._group.device, dtype=self._group.statistics_dtype).unbind()

    def _has_request(self) -> bool:
        self.before_asking()
        return bool(self._own_requests)

    def _after_batch(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        loop, carrier, self._carrier = self._trainer.fit_loop.epoch_loop, self._carrier, None
        if loop._should_accumulate() or loop.done:  # An epoch's own end comes first.
            return
        self._is_agreed |= self._group.any([self._has_request()])[0] if carrier is None else carrier.numbers[_KEY] > 0
        self._respond_if_agreed()

    def _after_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._is_agreed |= self._group.any([self._has_request()])[0]
        self._respond_if_agreed()

    def _start_evaluation(self, stock: Callable[[], None]) -> None:
        self._all_still_evaluate = not self._trainer.sanity_checking
        stock()

    def _before_evaluation_batch(self, stock: Callable[..., None], *args: Any) -> None:
        self._ask_during_evaluation(has_finished=False)
        if self._all_still_evaluate:
            self._respond_if_agreed()
        stock(*args)

    def _end_evaluation(self, stock: Callable[[], Any]) -> Any:
        self._ask_during_evaluation(has_finished=True)
        return stock()

    def _ask_during_evaluation(self, *, has_finished: bool) -> None:
        """The ranks may have different numbers of batches. The first to finish ends the asking for all."""
        if self._all_still_evaluate:
            is_requested, some_have_finished = self._group.any([self._has_request(), has_finished])
            self._is_agreed |= is_requested
            self._all_still_evaluate = not some_have_finished

    def _respond_if_agreed(self) -> None:
        if not self._is_agreed:
            return
        own, self._own_requests = self._own_requests, set()
        self._is_agreed, self._carrier = False, None
        requests: Requests = {}
        for rank, reasons in enumerate(self._group.gather_objects(sorted(own))):
            for reason in reasons:
                requests.setdefault(reason, []).append(rank)
        self.respond(requests)

    def _note_requeue(self, _: Any, number: int, frame: Any) -> None:
        self.request(signal.Signals(number).name)

    def _respond_as_lightning_would(self, requests: Requests) -> None:
        connector = self._connector
        if requests.keys() - {"SIGTERM"}:
            type(connector)._slurm_sigusr_handler_fn(connector, self.requeue_signal, None)
        if "SIGTERM" in requests:
            connector.received_sigterm = True
            package = type(connector).__module__.partition(".trainer.")[0]
            raise import_module(f"{package}.utilities.exceptions").SIGTERMException
