"""Lets a feature set a `Loop`'s accumulation, and pairs each backward with its batch."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from typing_extensions import override

from lightning_ballast.core import Accumulation
from lightning_ballast.core.capabilities import Planner
from lightning_ballast.core.weights import LossWeight
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.plain.host import LoopHost

Accumulate = int | Literal["auto"] | None


class LoopAccumulation(Accumulation):
    """What `accumulate="auto"` stands for."""

    divides_the_loss = False

    def __init__(self, host: LoopHost) -> None:
        self._host, self._reading = host, ExitStack()
        self.planned = 1
        self.most_batches: float = math.inf
        self.fetched: LossWeight | None = None
        """The weight of the batch that the user holds, until its backward."""

    @property
    @override
    def place_in_the_pass(self) -> int:
        return self._host.batch_index

    @override
    @contextmanager
    def planned_by(self, planner: Planner) -> Iterator[None]:
        self._planner, self.is_planned = planner, True
        with self._reading:
            yield

    def check(self, accumulate: Accumulate) -> None:
        if self.is_planned and accumulate != "auto":
            raise ConfigurationError(
                f'GlobalBatch says how many batches make a step, so pass `accumulate="auto"`; got {accumulate!r}. '
                "Each item is then an iterator over the batches of one step."
            )
        if accumulate == "auto" and not self.is_planned:
            raise ConfigurationError(
                '`accumulate="auto"` needs `lb.GlobalBatch` among the callbacks. Or give a number.'
            )

    def plan(self, loader: Any) -> int:
        self._reading.close()
        self.planned = self._planner.plan([loader])
        self.most_batches = self._reading.enter_context(self._planner.reading([loader])) or math.inf
        self._planner.check([loader])
        return self.planned

    def take_weight(self) -> LossWeight | None:
        weight, self.fetched = self.fetched, None
        if weight is None and self.is_planned:
            raise ConfigurationError(
                "GlobalBatch cannot tell which batch this loss belongs to. Take the batches from `loop.batches(loader, "
                'epochs=..., accumulate="auto")`, and call `loop.backward` once for each, before you take the next.'
            )
        return weight
