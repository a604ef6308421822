"""Keeps the batches of the few steps that an experiment may need."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast.core import Batch, Event, Run
from lightning_ballast.core.captures import Capture, bytes_in, copied, tensors_in
from lightning_ballast.core.repeating import Repeater

MOST_BYTES = 1 << 30
"""Of one step's batches on one rank. The micro-batches beyond it are left out."""
_MOST_BORROWED_BYTES = 1 << 25


class StoredStep:
    """This rank's batches of one step. They wait on the host, since the device may have no room to spare."""

    def __init__(self, numbers: dict[str, float]) -> None:
        self.captures: list[Capture] = []
        self.numbers = numbers
        """The module's numeric attributes as the step began, such as a counter or the weight of a term."""
        self.is_small = False
        self.writes: list[int] = []
        """How often each tensor of its last batch had been written to when `training_step` got it."""
        self._homes: dict[Tensor, torch.device] = {}
        self._bytes = 0

    def add(self, capture: Capture) -> None:
        size = bytes_in(capture.arguments)
        self._bytes += size
        self.is_small, self.writes = size <= _MOST_BORROWED_BYTES, _writes_to(capture.arguments)
        if self._bytes <= MOST_BYTES:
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


class _BorrowedStep(StoredStep):
    """A batch that has stayed where it lay."""

    @override
    def on_its_device(self, capture: Capture) -> Capture:
        return capture


_Call = tuple[Capture, dict[str, float]]


class StoredSteps:
    """Copies a step's batches only when it is asked to. Of any other step it keeps a reference to one small batch."""

    def __init__(self, run: Run, repeater: Repeater) -> None:
        self._module, self._repeater = run.host.module, repeater
        self.known: StoredStep | None = None
        """The first ordinary step after the restore point. Its loss is what those weights make of it."""
        self.latest: StoredStep | None = None
        """The running step, if it is being stored."""
        self._stores = self._has_begun = False
        self._unseen: Batch | None = None
        self._running: _Call | None = None
        self._previous: _Call | None = None
        run.subscribe(Event.TRAINING_STEP, self._see)

    def begin_step(self, *, stores: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._repeater.note_constants()
        self.latest, self._stores = None, stores

    def begin_batch(self, batch: Batch) -> None:
        self._unseen, self._running = batch, None

    def keep_as_previous(self) -> None:
        self._previous = self._running

    def previous(self) -> StoredStep | None:
        """The batch that `keep_as_previous` was last called after, unless something has written to it since."""
        if self._previous is None or self.known is None:
            return None
        capture, numbers = self._previous
        (step := _BorrowedStep(numbers)).captures.append(capture)
        return step if _writes_to(capture.arguments) == self.known.writes else None

    def close(self) -> None:
        self.known = self.latest = self._running = self._previous = None

    def _see(self, training_step: Callable[..., Any], *args: Any) -> Any:
        batch, self._unseen = self._unseen, None
        if batch is None:  # This is a second run.
            return training_step(*args)
        counters, known = self._repeater.reruns.counters(), self.known
        numbers = {name: value for name, value in vars(self._module).items() if type(value) in (int, float)}
        if self._stores:
            self.latest, randomness = self.latest or StoredStep(numbers), self._repeater.randomness.state()
            self.latest.add(Capture(args, counters, randomness, batch.losses, None, batch.weight))
        if known is not None and known.is_small and known.captures:
            randomness = known.captures[0].randomness  # Both sets of weights meet it with the same, so any will do.
            arguments = [each.copy() if type(each) in (dict, list) else each for each in args]
            self._running = Capture(arguments, counters, randomness, batch.losses, None, batch.weight), numbers
        return training_step(*args)


def _writes_to(arguments: Any) -> list[int]:
    return [0 if each.is_inference() else each._version for each in tensors_in(arguments)]
