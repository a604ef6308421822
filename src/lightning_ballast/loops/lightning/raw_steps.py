"""Notices an update that goes past Lightning and its hooks, and refuses it if a callback needs to see it."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ballast.core import Run
from lightning_ballast.core.unseen_steps import HandWrittenUpdates, trains_the_model
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.loops.lightning.packages import overrides
from lightning_ballast.strategy.changes import Fingerprints
from lightning_ballast.strategy.optimizers import with_wrapped

_WAY_OUT = (
    "Return each optimizer from `configure_optimizers`, and call `step` on what `self.optimizers()` returns, without "
    "`use_pl_optimizer=False`. For SAM, call `step(closure)` in place of `first_step` and `second_step`."
)


class RawSteps:
    """The driver tells it where in a batch the run is."""

    def __init__(self, run: Run) -> None:
        self._run, host = run, run.host
        self._acting, self._counting = run.acting_on_steps(), run.counting_steps()
        self.by_hand = HandWrittenUpdates(run.adapter, _WAY_OUT)
        if not (self._acting and (host.steps_by_hand or overrides(host.module, "optimizer_step"))):
            self.by_hand.note_step()
        self._watches_the_weights = host.steps_by_hand and any(each.restores_the_loop for each in run.features)
        """A resume begins where a step has ended. Until some optimizer steps, only the weights can tell that."""
        self._sample: Fingerprints | None = None
        self.may_have_updated = self.is_in_training_step = False
        self.stepping: Optimizer | None = None
        self.is_announced = False
        run.cleanup.callback(register_optimizer_step_pre_hook(self._before_any_step).remove)

    def begin_training_step(self) -> None:
        self.by_hand.check_last_batch()
        if self._watches_the_weights:
            adapter = self._run.adapter
            self._sample = Fingerprints.sampling(each for each in adapter.weights.values() if each.trainable)
        self.may_have_updated, self.is_in_training_step = self._watches_the_weights, True

    def has_updated(self) -> bool:
        """Whether the training step has ended a step of the module's own. Call it on all ranks."""
        sample, self._sample = self._sample, None
        if sample is not None and self._watches_the_weights:
            return self._run.adapter.group.any([bool(sample.changed())])[0]
        return self.may_have_updated

    def announce(self) -> None:
        self.is_announced, self._watches_the_weights = True, False
        self.by_hand.note_step()

    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.is_in_training_step or self.is_announced or optimizer is self.stepping:
            return
        if self.stepping is not None and optimizer in with_wrapped(self.stepping):
            return  # It has been handed the closure, which announces the step.
        run = self._run
        owner = next((each for each in run.host.optimizers if optimizer in with_wrapped(each)), None)
        trains = trains_the_model(optimizer, run.adapter)
        if needing := (self._counting if optimizer is owner else self._acting if trains else []):
            raise UnsupportedError(
                f"{type(optimizer).__name__}.step() was called past Lightning, where {type(needing[0]).__name__} "
                f"cannot see it. {_WAY_OUT}"
            )
        if owner is None:
            run.foreign_optimizers.note_step(optimizer, (run.host.epoch, run.host.batch_index))
        else:
            run.adapter.updates.finish(owner, applied=True)
        if run.host.steps_by_hand and (trains or owner is not None):
            self.may_have_updated, self._watches_the_weights = True, False
