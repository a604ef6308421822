"""Lets the features finish before the user's end hooks, which may save the model or edit it for good."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast.core import Run
from lightning_ballast.loops.lightning.evaluation import optimizer_switches
from lightning_ballast.patching import intercepted, patch_for_good
from lightning_ballast.shardwise import shipping
from lightning_ballast.strategy.versions import require


@contextmanager
def finishing(trainer: Trainer, run: Run) -> Iterator[None]:
    """No hook comes before all of `on_train_end`, and a `fit` that has nothing left to do calls none of those."""
    require(trainer, "_run_stage")
    is_finished = False

    def finish() -> None:
        nonlocal is_finished
        is_finished = True
        for feature in run.features:
            feature.finish(run)
        if shipping.is_shipped(run.host.module):
            for optimizer, method in optimizer_switches(trainer):
                patch_for_good(optimizer, method, _on_live_weights, run.host.module)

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

    with (
        intercepted(trainer.fit_loop, "on_run_end", before_the_end_hooks),
        intercepted(trainer, "_run_stage", after_the_stage),
    ):
        yield


def _on_live_weights(module: nn.Module, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A schedule-free optimizer is told to `eval` before the model is saved, and moves the weights in that."""
    with shipping.showing_live_weights(module, None):
        return switch(*args, **kwargs)
