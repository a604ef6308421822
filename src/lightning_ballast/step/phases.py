"""The phases of a run, as a callback sees them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.strategy import Adapter, Gradients

Section = Literal["data", "forward", "backward", "optimizer", "other"]


class Verdict(IntEnum):
    """The gravest one that a participant gives holds."""

    APPLY = 0
    SKIP = 1
    ROLL_BACK = 2


@dataclass
class Step:
    """One real step of one optimizer."""

    adapter: Adapter
    optimizer: Optimizer
    optimizer_index: int
    number: int
    """`trainer.global_step` before the step."""
    local_loss: Tensor | None = None
    """This rank's true loss, if a participant `judges` and a backward has run."""
    measured: Sequence[str] = ()
    packed: Tensor | None = None
    """What the participants measured, summed over all ranks, in the order of `measured`."""
    verdict: Verdict = Verdict.APPLY

    @property
    def names(self) -> frozenset[str]:
        """The parameters that the optimizer holds."""
        return self.adapter.optimized(self.optimizer)

    @cached_property
    def gradients(self) -> Gradients:
        """Only until the optimizer steps."""
        return self.adapter.gradients(self.optimizer).without(self.adapter.updates.frozen)

    @cached_property
    def totals(self) -> dict[str, Tensor]:
        return {} if self.packed is None else dict(zip(self.measured, self.packed.unbind(), strict=True))

    @cached_property
    def norm(self) -> Tensor:
        """The raw, unscaled global norm, the same on all ranks. Needs a participant that `reads_norm`."""
        return self.totals["squared_norm"].sqrt()

    @cached_property
    def readings(self) -> "Readings":
        """For a participant that `judges`. The first use makes the host wait for the device."""
        assert self.packed is not None
        totals = dict(zip(self.measured, self.packed.tolist(), strict=True))
        loss = totals["loss"] / totals["ranks_with_loss"] if totals["ranks_with_loss"] else None
        return Readings(loss, math.sqrt(totals["squared_norm"]))


@dataclass(frozen=True)
class Readings:
    """The same on all ranks."""

    loss: float | None
    """The mean over ranks, or None if no backward has run."""
    norm: float

    @property
    def loss_is_finite(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)

    @property
    def finite(self) -> bool:
        return self.loss_is_finite and math.isfinite(self.norm)


class Participant:
    """Each phase runs for all participants before the next begins, so their order does not matter."""

    reads_norm = False
    judges = False
    """Whether it may give a verdict other than APPLY."""
    steers = False
    """Whether it uses `adapter.updates`."""
    non_finite_limit = 0
    """For one that skips non-finite steps: how many in a row make it give up."""

    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        """Before the first batch of a Trainer call, with the model wrapped and the checkpoint loaded."""

    def choose_trainable(self) -> None:
        """The first thing in a training batch."""

    def start_batch(self) -> None:
        """Before the forward of a training batch."""

    def before_backward(self, loss: Tensor) -> None:
        """`loss` is as the engine gets it: divided, and scaled."""

    def after_backward(self) -> None:
        """After each backward."""

    def measure(self, step: Step) -> dict[str, Tensor]:
        """Scalars to sum over the ranks, in the step's one all-reduce. All ranks must give the same keys."""
        return {}

    def judge(self, step: Step) -> Verdict:
        """Decide from reduced values alone, so that all ranks agree."""
        return Verdict.APPLY

    def before_update(self, step: Step) -> None:
        """Just before a step that no one has withheld: the place to change the gradients."""

    def after_update(self, step: Step) -> None:
        """Straight after every step, applied or not, and before the schedulers."""

    def commit(self, step: Step) -> None:
        """After a step that was really applied."""

    def roll_back(self) -> None:
        """After a verdict of ROLL_BACK, as soon as the weights can be edited."""

    def undo_writes(self) -> None:
        """The first thing after a training batch: takes back what it should not have changed in the model."""

    def derive(self, applied: list[Step]) -> None:
        """Writes the parts of the model that follow from the batch's applied steps."""

    def end_batch(self, applied: list[Step]) -> None:
        """With the model as the batch leaves it. No communication: it also runs after another callback has raised."""

    def record(self) -> None:
        """When the batch's outcome is final: the place to write to disk."""

    def settle(self, applied: list[Step]) -> None:
        """The last thing in a batch, when all state is whole: the place to take a snapshot, or to raise."""

    def enter(self, section: Section) -> None:
        """The time from now on belongs to `section`."""

    def end_training(self) -> None:
        """On all ranks, when the training loop has ended without an error."""

    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        """Undo what the run changed. After a failure the other ranks may be gone, so do not communicate."""

    def mark(self) -> Any:
        """All that a rollback rewinds, but for `rewound_tensors`. It must not change afterwards."""

    def rewind(self, mark: Any) -> None:
        """Goes back to `mark`. The `rewound_tensors` are filled in next."""

    def after_rollback(self) -> None:
        """All state has been rewound."""

    def rewound_tensors(self) -> dict[str, Tensor]:
        """This rank's large tensors that a snapshot copies."""
        return {}
