"""A freeze schedule, applied to the names of one model."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping

from torch import nn

from lightning_ballast import names
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules.freezing import WHOLE_RUN, Window, merged
from lightning_ballast.strategy import ShardedModel


class FreezePlan:
    def __init__(self, schedule: Mapping[str, tuple[Window, ...]], model: ShardedModel) -> None:
        self.modules: dict[str, list[nn.Module]] = {}
        for path, module in names.named_modules(model.module):
            if path:
                self.modules.setdefault(path, []).append(module)
        self._weights = model.weights
        known = model.aliases | dict.fromkeys(self.modules, ())
        self.selected = {pattern: names.resolve([pattern], known, argument="schedule") for pattern in schedule}
        found: dict[str, list[Window]] = {}
        for pattern, selected in self.selected.items():
            # Only evaluation mode stops BatchNorm from writing to its statistics.
            owners = {name.rpartition(".")[0] for name in selected & model.buffers.keys()} - {""}
            for name in selected | owners:
                found.setdefault(name, []).extend(schedule[pattern])
        self._windows = {name: merged(windows) for name, windows in found.items()}
        edges = {edge for windows in schedule.values() for window in windows for edge in (window.start, window.stop)}
        self._changes = sorted(int(edge) for edge in edges - {0, math.inf})

    @property
    def constant(self) -> frozenset[str]:
        """The parameters that are frozen for the whole run."""
        return frozenset(name for name in self._weights if self._windows.get(name) == (WHOLE_RUN,))

    @property
    def changes(self) -> bool:
        return any(windows != (WHOLE_RUN,) for name, windows in self._windows.items() if name in self._weights)

    def period(self, step: int) -> int:
        """Steps in one period have the same things frozen."""
        return bisect_right(self._changes, step)

    def frozen_at(self, step: int) -> frozenset[str]:
        """Parameters, buffers and modules."""
        return frozenset(name for name, windows in self._windows.items() if any(step in window for window in windows))

    def thawing_after(self, step: int) -> list[str]:
        return [
            name
            for name in self._weights
            if any(step <= window.stop < math.inf for window in self._windows.get(name, ()))
        ]

    def check_something_trains(self, trainable: Collection[str], first_step: int, last_step: float) -> None:
        for step in (first_step, *(change for change in self._changes if first_step < change <= last_step)):
            if self.frozen_at(step).issuperset(trainable):
                raise ConfigurationError(
                    f"From step {step} on, the schedule leaves no parameter to train, and backward would fail. "
                    "Freeze less, or end the run before that step."
                )
