"""Refuses an update that goes past Lightning, which then calls no hook for it."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ballast.core import Phases, Run
from lightning_ballast.core.unseen_steps import HandWrittenUpdates, trains_the_model
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.loops.lightning.packages import overrides
from lightning_ballast.strategy.optimizers import with_wrapped

_WAY_OUT = (
    "Return each optimizer from `configure_optimizers`, and call `step` on what `self.optimizers()` returns, without "
    "`use_pl_optimizer=False`. For SAM, call `step(closure)` in place of `first_step` and `second_step`."
)


class RawSteps:
    """The driver tells it where in a batch the run is."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.by_hand = HandWrittenUpdates(run.adapter, _WAY_OUT)
        self._acts_on_steps = any(feature.freezes for feature in run.features) or any(
            each.judges or type(each).before_update is not Phases.before_update for each in run.phases.values()
        )
        if not (self._acts_on_steps and (run.host.steps_by_hand or overrides(run.host.module, "optimizer_step"))):
            self.by_hand.note_step()
        self.is_in_training_step = False
        self.stepping: Optimizer | None = None
        self.is_announced = False
        run.cleanup.callback(register_optimizer_step_pre_hook(self._before_any_step).remove)

    def announce(self) -> None:
        self.is_announced = True
        self.by_hand.note_step()

    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.is_in_training_step or self.is_announced or optimizer is self.stepping:
            return
        if self.stepping is not None and optimizer in with_wrapped(self.stepping):
            return  # It has been handed the closure, which announces the step.
        if optimizer in self._run.host.optimizers or (
            self._acts_on_steps and trains_the_model(optimizer, self._run.adapter)
        ):
            raise UnsupportedError(
                f"{type(optimizer).__name__}.step() was called past Lightning, where no callback can see it. {_WAY_OUT}"
            )
