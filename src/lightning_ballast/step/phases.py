"""The phases of a run, as a callback sees them."""

from dataclasses import dataclass, field
from functools import cached_property

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast.strategy import Adapter, Gradients


@dataclass
class Step:
    """One real step of one optimizer."""

    adapter: Adapter
    optimizer: Optimizer
    optimizer_index: int
    totals: dict[str, Tensor] = field(default_factory=dict)
    """What the participants measured, summed over all ranks."""

    @property
    def names(self) -> frozenset[str]:
        """The parameters that the optimizer holds."""
        return self.adapter.optimized(self.optimizer)

    @cached_property
    def gradients(self) -> Gradients:
        """Only until the optimizer steps."""
        return self.adapter.gradients(self.optimizer)

    @cached_property
    def norm(self) -> Tensor:
        """The raw, unscaled global norm, the same on all ranks. Needs a participant that `reads_norm`."""
        return self.totals["squared_norm"].sqrt()


class Participant:
    """Each phase runs for all participants before the next begins, so their order does not matter."""

    reads_norm = False

    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        """Before the first batch of a Trainer call, with the model wrapped and the checkpoint loaded."""

    def start_batch(self) -> None:
        """Before the forward of a training batch."""

    def measure(self, step: Step) -> dict[str, Tensor]:
        """Scalars to sum over the ranks, in the step's one all-reduce. All ranks must give the same keys."""
        return {}

    def before_update(self, step: Step) -> None:
        """Just before the optimizer steps: the place to change the gradients."""

    def commit(self, step: Step) -> None:
        """After a step that was really applied."""

    def end_batch(self, applied: list[Step]) -> None:
        """After a training batch, with the steps that were applied in it."""

    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        """Undo what the run changed. After a failure the other ranks may be gone, so do not communicate."""
