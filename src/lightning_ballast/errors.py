"""The exceptions that Ballast raises."""


class BallastError(Exception):
    """The base of every error that Ballast raises on purpose."""


class ConfigurationError(BallastError, ValueError):
    """An argument is wrong, or does not fit the model or the Trainer."""


class UnsupportedError(BallastError, RuntimeError):
    """The engine is set up in a way in which Ballast cannot give the right result."""


class CheckpointError(BallastError, RuntimeError):
    """Saved state is damaged, is from a newer release, or belongs to another model."""
