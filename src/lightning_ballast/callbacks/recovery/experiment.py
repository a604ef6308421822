"""Runs a known step and a suspect one again, with today's weights and with the restore point's."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.core import Batch, Batches, Event, Reruns, Run
from lightning_ballast.core.captures import Capture, bytes_in, copied, tensors_in, with_tensors
from lightning_ballast.core.repeating import Repeater
from lightning_ballast.errors import StorageError
from lightning_ballast.rules.spikes import severity

_MOST_BYTES = 1 << 30
"""Of one step's batches on one rank. The micro-batches beyond it are left out."""
_MOST_BORROWED_BYTES = 1 << 25


@dataclass(frozen=True)
class Figures:
    """The mean losses over all ranks. An experiment ends as soon as its outcome is clear, so some may be missing."""

    known_before: float
    """What the known step gave when the run trained on it, shortly before the suspicion."""
    known_now: float
    suspect_now: float | None = None
    suspect_restored: float | None = None
    known_restored: float | None = None

    @property
    def gain(self) -> float:
        """How much better the restore point's weights do, on the step on which they gain less."""
        if self.known_restored is None or self.suspect_restored is None:
            return -math.inf
        pairs = (self.known_now, self.known_restored), (self.suspect_now, self.suspect_restored)
        return min(severity(now) - restored if math.isfinite(restored) else -math.inf for now, restored in pairs)

    def fields(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        words = f"A known batch has gone from {self.known_before:.4g} to {self.known_now:.4g}"
        if self.known_restored is not None:
            words += f", and gives {self.known_restored:.4g} with the restore point's weights"
        if self.suspect_restored is not None:
            words += f". The suspect batch gives {self.suspect_now:.4g}, and {self.suspect_restored:.4g} with "
            words += "the restore point's weights" if self.known_restored is None else "those"
        return f"{words}."


class _CannotRunError(Exception):
    """A step cannot be run again. All ranks raise it together."""


class _StoredStep:
    """This rank's batches of one step. They wait on the host, since the device may have no room to spare."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self.numbers: dict[str, float] = {}
        """The module's numeric attributes as the step began, such as a counter or the weight of a term."""
        self._homes: dict[Tensor, torch.device] = {}
        self._bytes = 0

    def add(self, capture: Capture) -> None:
        self._bytes += bytes_in(capture.arguments)
        if self._bytes <= _MOST_BYTES:
            self.captures.append(replace(capture, arguments=copied(capture.arguments, self._put_away)))

    def on_its_device(self, capture: Capture) -> Capture:
        return replace(capture, arguments=copied(capture.arguments, lambda each: each.detach().to(self._homes[each])))

    def _put_away(self, tensor: Tensor) -> Tensor:
        place = "cpu" if type(tensor) is Tensor else tensor.device
        # The copy is queued ahead of the forward, which may write to its batch, and the host does not wait for it.
        is_queued = tensor.is_cuda and tensor.layout == torch.strided and not tensor.is_nested
        stored = tensor.detach().to(place, copy=True, non_blocking=is_queued)
        self._homes[stored] = tensor.device
        return stored


class _BorrowedStep(_StoredStep):
    """A small batch that is held where it lies. That takes no copy, so every step can afford it."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._versions = [(each, each._version) for each in tensors_in(capture.arguments) if not each.is_inference()]
        if bytes_in(capture.arguments) <= _MOST_BORROWED_BYTES:
            self.captures = [replace(capture, arguments=with_tensors(capture.arguments, lambda each: each))]
        else:
            self._versions = []

    @property
    def is_intact(self) -> bool:
        return bool(self.captures) and all(each._version == version for each, version in self._versions)

    @override
    def on_its_device(self, capture: Capture) -> Capture:
        return capture


class Experiments:
    """Stores the steps that an experiment needs, and carries it out."""

    def __init__(self, run: Run) -> None:
        self._host, self._group, self._repeater = run.host, run.adapter.group, Repeater(run)
        self.known: _StoredStep | None = None
        self.latest: _StoredStep | None = None
        """The running step, if it is being stored."""
        self._running: _BorrowedStep | None = None
        self._last_ordinary: _BorrowedStep | None = None
        self.passes = 0
        """How many steps have been run again."""
        self._unstored: Batch | None = None
        self._has_failed = False
        run.subscribe(Event.TRAINING_STEP, self._store)

    @staticmethod
    def are_possible(run: Run) -> bool:
        batches = run.find(Batches)
        return bool(run.find(Reruns) and batches and "training_step" not in batches.fetched_by_hand())

    def begin_step(self, *, stores: bool) -> None:
        self.latest = _StoredStep() if stores else None

    def begin_batch(self, batch: Batch) -> None:
        self._unstored, self._running = batch, None

    def keep_as_known(self) -> None:
        self.known = self.latest

    def note_an_ordinary_step(self) -> None:
        self._last_ordinary = self._running

    def close(self) -> None:
        self.known = self.latest = self._running = self._last_ordinary = None

    def run(
        self, restored: Callable[[], AbstractContextManager[None]], *, is_sound: Callable[[Figures], bool]
    ) -> Figures | None:
        """Compares the known step and the latest. Call it on all ranks.

        `restored` gives the block that has the restore point's weights. The rest is spared once the figures so far
        show that today's weights are sound. Returns None if the steps cannot be run again.
        """
        known, suspect = self.known, self.latest
        if known is None or suspect is None:
            return None
        self._repeater.randomness.find_generators()
        try:
            known_captures, suspect_captures = self._held_by_all(known), self._held_by_all(suspect)
            before = self._mean([(each, loss.item()) for each in known_captures for loss in each.losses])
            with self._repeater.keeping_weights():
                figures = Figures(before, self._loss_of(known, known_captures))
                if is_sound(figures):
                    return figures
                figures = replace(figures, suspect_now=self._loss_of(suspect, suspect_captures))
                with restored():
                    figures = replace(figures, suspect_restored=self._loss_of(suspect, suspect_captures))
                    if is_sound(figures):
                        return figures
                    return replace(figures, known_restored=self._loss_of(known, known_captures))
        except (_CannotRunError, StorageError) as error:
            if not self._has_failed:
                self._has_failed = True
                log.info(f"SpikeRollback cannot run a step again, so it needs overwhelming evidence. {error}")
            return None

    def gain_on_the_last_ordinary_step(self, restored: Callable[[], AbstractContextManager[None]]) -> float | None:
        """How much better the restore point's weights do on it, or None if that cannot be told."""
        step = self._last_ordinary
        if self._group.any([step is None or not step.is_intact])[0] or step is None:
            return None
        try:
            with self._repeater.keeping_weights():
                now = self._loss_of(step, step.captures)
                with restored():
                    return severity(now) - self._loss_of(step, step.captures)
        except (_CannotRunError, StorageError):
            return None

    def _store(self, training_step: Callable[..., Any], *args: Any) -> Any:
        batch, self._unstored = self._unstored, None
        if batch is None:
            return training_step(*args)
        counters = self._repeater.reruns.counters()
        numbers = {name: value for name, value in vars(self._host.module).items() if type(value) in (int, float)}
        if self.latest is not None:
            self.latest.numbers = self.latest.numbers if self.latest.captures else numbers
            self.latest.add(
                Capture(args, counters, self._repeater.randomness.state(), batch.losses, None, batch.weight)
            )
        if self.known is not None and self.known.captures:
            # It is compared only with itself, so any random state will do.
            randomness = self.known.captures[0].randomness
            self._running = _BorrowedStep(Capture(args, counters, randomness, [], None, batch.weight))
            self._running.numbers = numbers
        return training_step(*args)

    def _held_by_all(self, step: _StoredStep) -> list[Capture]:
        if not (count := min(self._group.gather_objects(len(step.captures)))):
            raise _CannotRunError(f"A batch takes more than {_MOST_BYTES >> 20} MiB.")
        return step.captures[:count]

    def _loss_of(self, step: _StoredStep, captures: Collection[Capture]) -> float:
        repeater, losses, failure = self._repeater, [], None
        self.passes += 1
        try:
            with repeater.leaving_no_trace():
                vars(self._host.module).update(step.numbers)
                for capture in captures:
                    found = repeater.run(step.on_its_device(capture), repeater.factor_for(len(captures)))
                    losses += [(capture, loss) for loss in found]
        except Exception as error:  # The user's code may not bear a second call, and the run must go on.
            failure = f"It raised {type(error).__name__}: {error}".splitlines()[0]
        return self._mean(losses, failure)

    def _mean(self, losses: list[tuple[Capture, float]], failure: str | None = None) -> float:
        """The loss of a step as its verdict would see it, from each rank's loss of each backward."""
        counts = [1 if capture.weight is None else capture.weight.items.item() for capture, _ in losses]
        total = sum(count * loss for count, (_, loss) in zip(counts, losses, strict=True))
        own = total, min(sum(counts), 1) if self._host.steps_by_hand else sum(counts), failure
        totals, items, failures = zip(*self._group.gather_objects(own), strict=True)
        if any(failures):
            raise _CannotRunError(next(filter(None, failures)))
        if not sum(items):
            raise _CannotRunError("It has given no loss.")
        return sum(totals) / sum(items)
