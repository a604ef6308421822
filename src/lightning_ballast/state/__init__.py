"""What training changes, and the one way to copy it and put it back.

Each part of the state is a `Rewindable`. A `Snapshot` copies any set of them, as for a rollback. A skipped step does
not reach the optimizer, so `ForwardState`, which copies the module's part alone, and `Tallies`, which copies the
metrics and the logged sums, are enough to undo it.
"""

from lightning_ballast.state.module import ForwardState, ModuleState, sparse_buffers, with_extra_state
from lightning_ballast.state.optimizer import OptimizerState, StepHistory
from lightning_ballast.state.parts import Rewindable, Tally, TrainingState, Weights
from lightning_ballast.state.tallies import Tallies

__all__ = [
    "ForwardState",
    "ModuleState",
    "OptimizerState",
    "Rewindable",
    "StepHistory",
    "Tallies",
    "Tally",
    "TrainingState",
    "Weights",
    "sparse_buffers",
    "with_extra_state",
]
