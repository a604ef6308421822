"""All that adds up the steps' results for the user: the metrics, and what the host logs."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from lightning_ballast.state.metrics import find_metrics
from lightning_ballast.state.parts import Tally


class Tallies:
    """A copy of them from the start of the running step, to which a skip goes back.

    A rollback goes no further back than that, since an epoch's mean tells of the steps as they were taken.
    """

    def __init__(self, module: nn.Module, of_the_host: Sequence[Tally] = (), holders: Iterable[object] = ()) -> None:
        self._module, self._of_the_host, self._holders = module, of_the_host, holders
        self._metrics: dict[int, Tally] = {}
        self._structure: object = None
        self._marks: dict[Tally, Any] = {}
        self._progress: dict[Tally, object] = {}
        self._steps = 0

    def take(self, structure: object) -> None:
        """`structure` is another object whenever the model has other submodules."""
        self._steps += 1
        # Nothing tells of a metric that joins a plain list or dict, but most do so early.
        if structure is not self._structure or self._steps.bit_count() == 1:
            found = find_metrics(self._module, self._holders)
            self._structure, self._metrics = structure, {key: self._metrics.get(key, new) for key, new in found.items()}
        self.forget()
        self._marks = {tally: tally.mark() for tally in (*self._metrics.values(), *self._of_the_host)}

    def pause(self) -> None:
        """Call it between two batches of one step, where a validation or an epoch's end may come."""
        self._progress = {tally: tally.progress() for tally in self._marks}

    def go_on(self) -> None:
        """Keeps what has happened since `pause`, which is no work of the step's."""
        for tally, progress in self._progress.items():
            if tally.progress() != progress:
                self._marks[tally] = tally.mark()
        self._progress = {}

    def put_back(self) -> None:
        for tally, mark in self._marks.items():
            tally.rewind(mark)

    def forget(self) -> None:
        self._marks, self._progress = {}, {}
