"""Going past a step without running any of it, as is needed for one that crashes the job."""

from abc import abstractmethod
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
    """Tells a host which steps to go past. All ranks call it together."""

    def skips_the_next_step(self) -> bool:
        """It is asked before a step's first batch is fetched."""

    def note_a_skip(self, step: int, batches: list[SkippedBatch]) -> None: ...


class SkippableData(Protocol):
    """The training data of a feature that reads it in the host's place."""

    def can_load(self, batches: int) -> bool:
        """Loads so many batches ahead, and tells whether that has worked."""

    def pass_over(self) -> None:
        """Has the next fetch move on without loading any sample, where a loader allows that."""

    def running_samples(self) -> list[Any]:
        """What each loader has given to the last fetch. Each has `indices`, and `str` puts it into words."""


class Skipping(Capability):
    """Moves the counters and the data on by a step, and calls none of the user's code for it."""

    purpose = "to go past a step without running it"
    skipper: Skipper | None = None
    """A feature sets it in `start`."""
    data: SkippableData | None = None
    """A feature sets it. Without it, a skipped step's batches are loaded and dropped."""

    @abstractmethod
    def can_load_the_next_step(self) -> bool:
        """Whether this rank's batches are known to load. They then wait for their fetch."""

    def describe_the_last_fetch(self, number: int) -> SkippedBatch:
        if self.data is None:
            return SkippedBatch(number, f"batch {number}", [])
        loaders = self.data.running_samples()
        return SkippedBatch(number, ", and ".join(map(str, loaders)), [each.indices for each in loaders])
