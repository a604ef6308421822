"""The exceptions that Ballast raises."""

import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from lightning_ballast.redaction import redacted


class BallastError(Exception):
    """The base of every error that Ballast raises on purpose. Its message has no secret of a URL."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class ConfigurationError(BallastError, ValueError):
    """An argument is wrong, or does not fit the model or the Trainer."""


class UnsupportedError(BallastError, RuntimeError):
    """The engine is set up in a way in which Ballast cannot give the right result."""


class CheckpointError(BallastError, RuntimeError):
    """Saved state is damaged, is from a newer release, or belongs to another model."""


class UnfinishedCheckpointError(CheckpointError):
    """A checkpoint is cut short, lacks a file or fails a checksum, as a kill or a crash may leave it."""


class NotResumableError(CheckpointError):
    """A file is whole, but neither a Trainer nor a `Loop` saved it."""


class StorageError(BallastError, OSError):
    """A checkpoint, a snapshot or an export could not be written, or its store cannot be reached."""


class UnusedParametersError(BallastError, RuntimeError):
    """`UnusedParameters` found something that the engine, or its `action`, does not allow."""


class BadStepError(BallastError):
    """The run has ended over a bad step. The attributes are the fields of that step's incident.

    Those from `module` on are None without `BlackBox`.

    Attributes:
        step: As `trainer.global_step` counts it.
        optimizer: The index of the optimizer whose step it was.
        epoch: None in a `Loop` that counts no epochs.
        batch: With accumulation, the micro-batch at fault, or the step's last if that is not known.
        ranks: Those whose loss is not finite, or makes much of a spike. If only the gradient is bad, the engine has
            mixed the ranks' gradients by then, and it takes `BlackBox` to name one.
        losses: The loss of each of those ranks.
        modules: Up to 50 that carry the bad or excess gradient, with the likeliest origin first. A NaN in the forward
            spoils all gradients alike, so only `module` tells where that began.
        module: The first whose output or gradient was not finite. It is "input" for a bad batch, "training_step" for
            code outside all submodules, and None for a spike.
        stage: "input", "forward", "loss" or "backward".
        rank: The one on which it began.
        samples: The dataset indices of that rank's batch, if `ExactResume` reads a map-style loader. Several loaders
            give a list each.
        recording: The path of that batch and its random state, for `replay`.
        reproducible: Whether a second run gave a loss within 2% of the first, and a gradient at least half as large.
    """

    step: int | None = None
    optimizer: int | None = None
    epoch: int | None = None
    batch: int | None = None
    ranks: Sequence[int] = ()
    losses: Mapping[int, float | None] = MappingProxyType({})
    modules: Sequence[str] = ()
    module: str | None = None
    stage: str | None = None
    rank: int | None = None
    samples: Sequence[Any] | None = None
    recording: str | None = None
    reproducible: bool | None = None

    def __init__(self, *args: object, **fields: Any) -> None:
        super().__init__(*args)
        vars(self).update(fields)


class NonFiniteError(BadStepError, FloatingPointError):
    """`NonFiniteGuard` has given up. The model holds its last good state."""


class DivergenceError(BadStepError, RuntimeError):
    """`SpikeRollback` has given up. The model holds its last good state."""


class ReplicaMismatchError(BallastError, RuntimeError):
    """`ReplicaCheck` has found ranks with different weights, and cannot tell or restore the right ones."""


class Preempted(SystemExit):
    """`Preemption` has saved a checkpoint, and ends the process. `except Exception` does not catch it.

    Args:
        code: The exit code.
        checkpoint: The path of the checkpoint. It is empty after a trial of the Tuner, in which there is nothing to
            save.
    """

    def __init__(self, code: int, checkpoint: str = "") -> None:
        super().__init__(code)
        self.checkpoint = checkpoint


class CrashLoop(SystemExit):
    """`Protection` has found that no restart gets any further, and ends the process.

    Args:
        code: The exit code.
    """

    EXIT_CODE = 77

    def __init__(self, code: int = EXIT_CODE) -> None:
        super().__init__(code)


def add_note(exception: BaseException, note: str) -> None:
    """Adds a line to what a traceback shows of an exception, which keeps its type."""
    if sys.version_info >= (3, 11):
        exception.add_note(note)
    elif isinstance(exception, OSError) and exception.strerror:  # Python 3.10 has no notes, so the message takes it.
        exception.strerror += f"\n{note}"
    else:
        exception.args = (f"{exception}\n{note}",)
