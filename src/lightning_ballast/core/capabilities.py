"""What some hosts offer beyond `Host`: events to run code around, and services.

A feature lists the services that it cannot do without in `needs`, and gets each with `run.use`. `Stopping` is
one more, and has a file of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor


class Event(Enum):
    """Some work of the host's. A subscriber is given the function that does it, and then that function's arguments.

    The first four come with `Batches`. They also come in the Tuner's trials, for which no phase is called.
    """

    CAST = auto()
    """A batch is cast to the run's precision, which is the first thing that happens to it."""
    TRANSFER = auto()
    """A batch goes to the device, through the user's hooks."""
    TRAINING_STEP = auto()
    BACKWARD = auto()
    SAVE = auto()
    """A checkpoint is made and written."""


class Capability(ABC):
    purpose: ClassVar[str]
    """It ends the sentence with which a host refuses a feature "which needs ..."."""


@dataclass(frozen=True)
class Saving(Capability):
    """Checkpoints in the host's own format."""

    purpose = "to save a checkpoint"

    save: Callable[[str], None]
    """Writes all that a resume needs to a path or URL. Call it on all ranks, at a safe point."""


class Batches(Capability):
    """The batches on their way to the model."""

    purpose = "to see each batch on its way to the model"

    @property
    @abstractmethod
    def are_for_training(self) -> bool:
        """False during an evaluation."""

    @abstractmethod
    def cast(self, batch: Any) -> Any:
        """Casts to the run's precision, which is no `Event.CAST`."""

    @abstractmethod
    def fetched_by_hand(self) -> list[str]:
        """Returns the step methods of this run that fetch their own batches, which are never transferred."""

    @abstractmethod
    def each_loaders_part(self, batch: Any, change: Callable[[Any], Any]) -> Any:
        """Changes each loader's part of a batch that several loaders have made together."""

    @abstractmethod
    def training_sample(self, max_samples: int | None) -> AbstractContextManager[Iterator[Any]]:
        """Gives this rank's share of the training data on the device, and leaves the run's randomness alone."""


class Counters(NamedTuple):
    """Where the run stands, as a training step may read it."""

    step: int
    epoch: int
    batch: int
    total_batch: int


class Reruns(Capability):
    """Runs the user's training step once more, without moving the run on."""

    purpose = "to run a training step again"

    @abstractmethod
    def counters(self) -> Counters: ...

    @abstractmethod
    def limits(self) -> dict[str, float]:
        """What a schedule in the user's code is computed from."""

    @abstractmethod
    def autocast_dtype(self) -> torch.dtype | None:
        """What the host casts to in a training step, if anything."""

    @abstractmethod
    def training_step(self, arguments: Sequence[Any], counters: Counters, backward: Callable[..., None]) -> Any:
        """Nothing is logged, no optimizer or scheduler steps, and `backward` stands in for the step's own."""

    @abstractmethod
    def loss_of(self, output: Any) -> Tensor | None:
        """What the host would run a backward on, once the training step has returned this."""


class Validations(Capability):
    """A validation's metrics, before anything stops the run on them or saves it."""

    purpose = "the metrics of each validation"

    @abstractmethod
    def followed_by(self, judge: Callable[[Mapping[str, Any]], None], way_out: str) -> AbstractContextManager[None]:
        """All ranks call `judge` together, with their metrics, after each validation that the schedule asks for."""

    @abstractmethod
    def patience_of_early_stopping(self, monitor: str | None) -> list[int]: ...

    @abstractmethod
    def hold_early_stopping(self, monitor: str | None, checks_since_best: int) -> None:
        """`EarlyStopping` has yet to count this validation, and will then have counted no more than this."""

    @abstractmethod
    def renew_patience(self) -> None:
        """`EarlyStopping` and `ReduceLROnPlateau` have yet to count this validation, which then brings them to 0."""
