"""Lets the features finish before the user's end hooks, which may save the model or edit it for good."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.core import Run
from lightning_ballast.loops.lightning import patches
from lightning_ballast.shardwise import shipping


def finishing(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """No hook comes before all of `on_train_end`, and a `fit` that has nothing left to do calls none of those."""
    is_finished = False

    def finish() -> None:
        nonlocal is_finished
        is_finished = True
        for feature in run.features:
            feature.finish(run)
        if shipping.is_shipped(run.host.module):
            for patch in patches.OPTIMIZER_MODES:
                patches.subscribe_for_good(trainer, patch, _on_live_weights, run.host.module)

    def before_the_end_hooks(call_hooks: Callable[[], None]) -> None:
        # The Tuner takes the callbacks out while it runs.
        if run.features[0] in trainer.callbacks:  # type: ignore[attr-defined]
            run.end_training()
            finish()
        call_hooks()

    def after_the_stage(run_stage: Callable[[], Any]) -> Any:
        results = run_stage()
        if not is_finished:
            finish()
        return results

    subscribers: patches.Subscribers = {patches.TRAINING_END: before_the_end_hooks} if run.host.trains else {}
    if run.overriding("finish"):
        subscribers[patches.STAGE] = after_the_stage
    return patches.subscribed(trainer, subscribers)


def _on_live_weights(module: nn.Module, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A schedule-free optimizer is told to `eval` before the model is saved, and moves the weights in that."""
    with shipping.showing_live_weights(module, None):
        return switch(*args, **kwargs)
