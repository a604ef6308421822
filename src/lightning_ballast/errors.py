"""The exceptions that Ballast raises."""


class BallastError(Exception):
    """The base of every error that Ballast raises on purpose."""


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
    """A checkpoint, a snapshot or an incident could not be written, or its store cannot be reached."""


class UnusedParametersError(BallastError, RuntimeError):
    """`UnusedParameters` found something that the engine, or its `action`, does not allow."""


class NonFiniteError(BallastError, FloatingPointError):
    """`NonFiniteGuard` has given up. The model holds its last good state."""


class DivergenceError(BallastError, RuntimeError):
    """`SpikeRollback` has given up. The model holds its last good state."""


class ReplicaMismatchError(BallastError, RuntimeError):
    """`ReplicaCheck` has found ranks with different weights, and cannot tell or restore the right ones."""


class Preempted(SystemExit):
    """`Preemption` has saved a checkpoint, and ends the process. `except Exception` does not catch it.

    `checkpoint` is its path. It is empty after a trial of the Tuner, in which there is nothing to save.
    """

    def __init__(self, code: int, checkpoint: str = "") -> None:
        super().__init__(code)
        self.checkpoint = checkpoint
