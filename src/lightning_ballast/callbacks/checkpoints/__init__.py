"""`Checkpoints`, which owns the checkpoints of a run."""
