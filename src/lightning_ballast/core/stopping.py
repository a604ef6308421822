"""The request to stop: any rank may make one at any moment, and all ranks act on it together at a safe point."""

import inspect
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import FrameType
from typing import Protocol

from torch import Tensor
from typing_extensions import override

from lightning_ballast.core.capabilities import Capability
from lightning_ballast.core.feature import Run
from lightning_ballast.core.loader_workers import shielding_loader_workers
from lightning_ballast.core.phases import Phases, Step
from lightning_ballast.signals import Handler, handled_by, sigterm_at_the_parents_death

Requests = dict[str, list[int]]
"""Each reason to stop, such as a signal's name, with the ranks that have it."""
_KEY, _ERRAND_KEY = "ballast/stop_requests", "ballast/errand_is_due"


class Errand(Protocol):
    """Work that a feature does at the safe points, on all ranks together."""

    def is_due(self) -> bool:
        """This rank's opinion. It travels with the question whether to stop, and so costs no collective."""

    def after_a_step(self, is_due: bool) -> None:
        """Comes once after each step, unless the run stops there. `is_due` tells whether some rank has said so."""

    def before_stopping(self, requests: Requests) -> None:
        """Comes before the host's own response to requests for which no feature has one."""


class Stopping(Capability, Phases):
    """The capability to stop a run. A host overrides what is particular to it.

    A feature says what counts as a request, and how to respond. The host says where its state is whole. The ranks ask
    one another once a step, and the question travels in the step's all-reduce if there is one.
    """

    purpose = "to stop the run"
    requeue_signal: signal.Signals | None = None
    """The signal with which the user has told the host that SLURM warns."""
    allows_requeue = True
    hosts_signals: Sequence[str] = ()
    """Those for which the host sets a handler anyway, even over one that was set in C."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.own_requests: set[str] = set()
        """This rank's, since the ranks last took them. A signal handler may add to it."""
        self.conditions: dict[str, Callable[[], bool]] = {}
        """Reasons, each with a test that runs whenever this rank is asked."""
        self.responses: list[tuple[Collection[str], Callable[[Requests], None]]] = []
        """The first one that has one of the requests among its reasons is called, on all ranks together."""
        self.errand: Errand | None = None
        self.on_a_signal: Callable[[], None] = lambda: None
        """It is called inside the handler."""
        self.due_handlers: set[str] = set()
        """The signals whose earlier handlers have yet to run. One may have reached only another rank."""
        self._earlier_handlers: dict[str, Handler] = {}
        self._is_agreed = False
        self._carrier: Step | None = None
        """The step whose all-reduce has carried the question."""

    # For features

    @contextmanager
    def catching(self, names: Sequence[str]) -> Iterator[None]:
        """Turns these signals into requests inside the block, and lets a loader's workers outlive them.

        Their earlier handlers wait, since they may end the process. If the run ends well, none of them is left out.
        """
        with ExitStack() as caught:
            for name in names:
                earlier = signal.getsignal(signal.Signals[name])
                if callable(earlier) and earlier not in (signal.default_int_handler, self._note):
                    self._earlier_handlers[name] = earlier
                caught.enter_context(handled_by(self._note, signal.Signals[name]))
            if "SIGTERM" in names:
                caught.enter_context(sigterm_at_the_parents_death())
            caught.enter_context(shielding_loader_workers(frozenset(signal.Signals[name] for name in names)))
            yield
        if not self._run.failed:
            self.run_due_handlers()

    def run_due_handlers(self) -> None:
        for name, handler in self._earlier_handlers.items():
            if name in self.due_handlers:
                self.due_handlers.remove(name)
                handler(signal.Signals[name], inspect.currentframe())

    def take_requests(self) -> Requests:
        """Returns all ranks' requests since the last call. Call it on all ranks."""
        own, self.own_requests = self.own_requests, set()
        requests: Requests = {}
        for rank, reasons in enumerate(self._run.host.group.gather_objects(sorted(own))):
            for reason in reasons:
                requests.setdefault(reason, []).append(rank)
        return requests

    @property
    def is_training_over(self) -> bool:
        return self._run.host.activity.current == "training end"

    @property
    def is_in_a_trial(self) -> bool:
        """Whether the host only tries something out, and will throw the weights away."""
        return False

    def let_ranks_exit_apart(self) -> None:
        """Keeps a launcher of the host's own from killing the ranks that exit last."""

    # For hosts

    @property
    def is_in_use(self) -> bool:
        """Whether some feature needs the safe points."""
        return bool(self.responses) or self.errand is not None

    def after_a_step(self, *, asks_anew: bool = False) -> None:
        """A safe point that all ranks reach once after each step. It takes the answer that the step has brought."""
        carrier, self._carrier, errand = self._carrier, None, self.errand
        if carrier is None or asks_anew:
            (is_due,) = self.ask(errand is not None and errand.is_due())
        else:
            self._is_agreed |= carrier.numbers[_KEY] > 0
            is_due = carrier.numbers.get(_ERRAND_KEY, 0) > 0
        self.respond_if_agreed()
        if errand is not None:
            errand.after_a_step(is_due)

    def safe_point(self) -> None:
        """Any other safe point that all ranks reach. It takes an all-reduce of its own."""
        self.ask()
        self.respond_if_agreed()

    def ask(self, *flags: bool) -> list[bool]:
        """Finds out whether some rank has a request. For each of the `flags`, it returns whether some rank has that."""
        is_requested, *answers = self._run.host.group.any([self._has_request(), *flags])
        self._is_agreed |= is_requested
        return answers

    def respond_if_agreed(self) -> None:
        if self._is_agreed:
            self._is_agreed, self._carrier = False, None
            requests = self.take_requests()
            fitting = (respond for reasons, respond in self.responses if requests.keys() & set(reasons))
            if (respond := next(fitting, None)) is None and self.errand is not None:
                self.errand.before_stopping(requests)
            (respond or self._respond_by_default)(requests)

    def _respond_by_default(self, requests: Requests) -> None:
        """Does what the signals would have done if they had not been caught."""
        if "SIGTERM" in requests and not self.is_training_over:
            self.due_handlers.add("SIGTERM")
            self.run_due_handlers()
            if "SIGTERM" not in self._earlier_handlers:
                self.let_ranks_exit_apart()
                raise SystemExit(128 + signal.SIGTERM)

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        if not self._rides_on_steps:
            return {}
        flag = step.host.group.zero_and_one
        errand = {} if self.errand is None else {_ERRAND_KEY: flag[self.errand.is_due()]}
        return {_KEY: flag[self._has_request()], **errand}

    @override
    def after_update(self, step: Step) -> None:
        if self._rides_on_steps:
            self._carrier = step

    @cached_property
    def _rides_on_steps(self) -> bool:
        phases = self._run.phases.values()
        has_an_all_reduce = any(each.reads_norm or each.judges or each.always_measures for each in phases)
        return has_an_all_reduce and self._run.host.group.size > 1

    def _has_request(self) -> bool:
        for reason, holds in self.conditions.items():
            if holds():
                self.own_requests.add(reason)
        return bool(self.own_requests)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.due_handlers.add(name := signal.Signals(number).name)
        self.own_requests.add(name)
        self.on_a_signal()
