"""Going past a step without running any of it, as is needed for one that crashes the job."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from lightning_ballast.core.capabilities import Capability


class SkippedBatch(NamedTuple):
    """One of this rank's batches of a skipped step."""

    number: int
    words: str
    """What it would have held, for a message."""
    indices: list[list[Any] | None]
    """Each loader's into its dataset, where those are known."""


class Skipper(Protocol):
    """Tells a host which steps to go past."""

    def skips_the_next_step(self) -> bool:
        """It is asked on all ranks, before a step's first batch is fetched."""

    def note_a_skip(self, step: int, batches: list[SkippedBatch]) -> None:
        """It is told on all ranks."""

    def steps_from_a_crash(self) -> float:
        """How far the running step is from the nearest whose samples may crash the job."""


class SkippableData(Protocol):
    """The training data of a feature that reads it in the host's place."""

    @property
    def can_pass_over(self) -> bool:
        """Whether the next batch can be left unloaded. Otherwise the next two methods must not be called."""

    def can_load(self, batches: int) -> bool:
        """Loads so many batches ahead, and tells whether that has worked."""

    def pass_over(self) -> None:
        """Has the next fetch move on without loading any sample."""

    def running_samples(self) -> list[Any]:
        """What each loader has given to the last fetch. Each has `indices`, and `str` puts it into words."""


class Skipping(Capability):
    """Moves the counters and the data on by a step, and calls none of the user's code for it."""

    purpose = "to go past a step without running it"

    def __init__(self) -> None:
        self.skipper: Skipper | None = None
        """A feature sets it in `start`."""
        self.find_data: Callable[[], SkippableData | None] = lambda: None
        """Another sets this in `prepare`. Without it, a skipped step's batches are loaded and dropped."""

    @property
    @abstractmethod
    def batches_of_the_next_step(self) -> int: ...

    @property
    def passable_data(self) -> SkippableData | None:
        return data if (data := self.find_data()) is not None and data.can_pass_over else None

    def steps_from_a_crash(self) -> float:
        return math.inf if self.skipper is None else self.skipper.steps_from_a_crash()

    def drop_a_batch(self, fetch: Callable[[], object], number: int) -> SkippedBatch:
        if (passable := self.passable_data) is not None:
            passable.pass_over()
        fetch()
        if (data := self.find_data()) is None:
            return SkippedBatch(number, f"batch {number}", [])
        loaders = data.running_samples()
        return SkippedBatch(number, ", and ".join(map(str, loaders)), [each.indices for each in loaders])
