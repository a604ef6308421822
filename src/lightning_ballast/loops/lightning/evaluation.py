"""Evaluates inside the features' `evaluating` blocks, so that edits which undo each other land on the same weights.

A callback cannot arrange that from its own hooks, since other hooks come before and after those at both ends.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.core import Run
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.packages import is_users


class Evaluations:
    def __init__(self, trainer: Trainer, run: Run, start_run: Callable[[], None]) -> None:
        self._trainer: Any = trainer
        self._run, self._start_run = run, start_run
        self._open = ExitStack()

    def take_part(self) -> None:
        """Call it after the safe points are in effect, so that all ranks ask there inside the blocks."""
        trainer = self._trainer
        start, end = patches.EVALUATION_START_HOOKS, patches.EVALUATION_END_HOOKS
        if not self._run.overriding("evaluating"):
            for loop in patches.EVALUATION.owners(trainer):
                self._subscribe(loop, {})
            return
        # A callback may run another stage's loop by itself, as for a test after each epoch.
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop):
            self._subscribe(loop, {start: self._start, end: partial(self._end, "validation")})
        self._subscribe(trainer.test_loop, {start: self._start, end: partial(self._end, "test")})
        start, end = patches.PREDICTION_START_HOOKS, patches.PREDICTION_END_HOOKS
        self._subscribe(trainer.predict_loop, {start: self._start, end: partial(self._end, "predict")})

    def _subscribe(self, loop: Any, subscribers: patches.Subscribers) -> None:
        subscribers[patches.EVALUATION] = partial(self._run_even_without_batches, loop)
        self._run.cleanup.enter_context(patches.subscribed(self._trainer, subscribers, only=loop))

    def close(self) -> None:
        self._open.close()

    def _run_even_without_batches(self, loop: Any, run_loop: Callable[[], Any]) -> Any:
        """A rank with no batches calls none of the hooks, but the others need it to enter and leave the blocks."""

        def set_up_and_enter(setup_data: Callable[[], None]) -> None:
            setup_data()
            if loop.skip and self._trainer.world_size > 1:
                self._enter()

        with patches.subscribed(self._trainer, {patches.EVALUATION_DATA: set_up_and_enter}, only=loop):
            results = run_loop()
        self.close()
        return results

    def _start(self, call_hooks: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._enter()
        call_hooks(*args, **kwargs)

    def _enter(self) -> None:
        if self._run.features[0] in self._trainer.callbacks:  # The Tuner takes the callbacks out while it runs.
            self._start_run()
            for feature in self._run.features:
                self._open.enter_context(feature.evaluating(self._run))
            self._switch_optimizers_on_live_weights()

    def _switch_optimizers_on_live_weights(self) -> None:
        """A schedule-free optimizer moves the weights in `eval` and `train`. Its state belongs to the live ones."""

        def on_live_weights(switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as blocks:
                for feature in self._run.features:
                    blocks.enter_context(feature.showing_live_weights())
                return switch(*args, **kwargs)

        subscribers: patches.Subscribers = dict.fromkeys(patches.OPTIMIZER_MODES, on_live_weights)
        self._open.enter_context(patches.subscribed(self._trainer, subscribers))

    def _end(self, stage: str, call_hooks: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The blocks end as early as they may, so that a checkpoint seldom needs the weights exchanged twice more."""
        module, hook = self._run.host.module, f"on_{stage}_end"
        callbacks = [callback for callback in self._trainer.callbacks if is_users(getattr(callback, hook))]

        def call_and_close(last_hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            waiting.close()
            last_hook(*args, **kwargs)
            self.close()

        with ExitStack() as waiting:
            if is_users(getattr(module, f"on_{stage}_start")) and is_users(getattr(module, hook)):
                pass  # The module's end hook comes last of all, and may undo what its start hook has done.
            elif callbacks:
                last: patches.Subscribers = {patches.LAST_END_HOOKS[stage]: call_and_close}
                waiting.enter_context(patches.subscribed(self._trainer, last, only=callbacks[-1]))
            else:
                self.close()
            call_hooks(*args, **kwargs)
        self.close()
