"""Takes a Trainer past a step without running it. Lightning's own ways to skip all load the batch, and call hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast.core import Run
from lightning_ballast.core.skipping import SkippedBatch, Skipping
from lightning_ballast.hosts.lightning import patches


class TrainerSkipping(Skipping):
    """Under manual optimization, a step is one batch to it, and `global_step` stays where it is."""

    def __init__(self, trainer: Trainer, run: Run) -> None:
        super().__init__()
        self._trainer: Any = trainer
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._run = run
        self._skipped: list[SkippedBatch] | None = None
        """The batches so far of the step that is being skipped."""

    def in_place_of_batches(self) -> AbstractContextManager[None]:
        """Subscribes. Enter it before the features do, so that they follow a skipped batch like any other."""
        return patches.subscribed(self._trainer, {patches.BATCH: self._run_or_skip})

    @property
    @override
    def batches_of_the_next_step(self) -> int:
        left = self._trainer.num_training_batches - self._loop.batch_progress.current.ready
        return min(self._trainer.accumulate_grad_batches, left)

    def _run_or_skip(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if (skipper := self.skipper) is None:
            return advance(fetcher)
        if self._loop.batch_progress.current.ready % self._trainer.accumulate_grad_batches == 0:
            self._skipped = [] if skipper.skips_the_next_step() else None
        if (skipped := self._skipped) is None:
            return advance(fetcher)
        step = self._trainer.global_step
        skipped.append(self._pass_over_a_batch(fetcher))
        if self._loop._accumulated_batches_reached() or self._loop._num_ready_batches_reached():
            self._skipped = None
            skipper.note_a_skip(step, skipped)
            self._count_a_step()
        return None

    def _pass_over_a_batch(self, fetcher: Any) -> SkippedBatch:
        progress = self._loop.batch_progress
        skipped = self.drop_a_batch(fetcher.__next__, progress.current.ready)
        progress.is_last_batch = fetcher.done
        progress.increment_ready()
        progress.increment_started()
        progress.increment_processed()
        progress.increment_completed()
        return skipped

    def _count_a_step(self) -> None:
        """Moves `global_step` and the schedulers on, as a step does that is withheld for a NaN."""
        loop = self._loop
        if not self._run.host.steps_by_hand:
            loop.automatic_optimization.optim_progress.optimizer.step.increment_ready()
            loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
