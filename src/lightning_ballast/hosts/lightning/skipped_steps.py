"""Keeps what a skipped step has logged from all that acts on logged values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.core import Run
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.logged_values import LoggedValues


def hiding_skipped_steps(trainer: Trainer, run: Run, logged: LoggedValues) -> AbstractContextManager[Any]:
    """The core undoes what `training_step` has added up. This adds the hooks at the batch's end, and the monitors.

    A monitor has the value of the last step that was applied. If there has been none, it passes its turn.
    """
    steps = run.steps

    def save_at_batch_end(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        steps.undo_tallies()
        hook(*args, **kwargs)

    def after_the_hooks(go_on: Callable[[], None]) -> None:
        steps.close_batch()
        logged.send_skipped_values()
        go_on()

    def rank(monitor: str | None, check: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not logged.lacks(monitor):
            check(*args, **kwargs)

    def stop_early(monitor: str, check: Callable[..., None], *args: Any) -> None:
        # A validation may come between two batches of a step, which is still to be judged.
        if not (steps.is_unfinished and run.host.group.any([logged.is_bad_in_this_batch(monitor)])[0]):
            rank(monitor, check, *args)

    def step_schedulers(update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as blocks:
            for config in trainer.lr_scheduler_configs:
                if config.reduce_on_plateau and logged.lacks(config.monitor):
                    idle: patches.Subscribers = {patches.SCHEDULER_STEP: lambda *_, **__: None}
                    blocks.enter_context(patches.subscribed(trainer, idle, only=config.scheduler))
            update(*args, **kwargs)

    subscribers: patches.Subscribers = {
        patches.SAVER_AT_BATCH_END: save_at_batch_end,
        patches.AFTER_BATCH_HOOKS: after_the_hooks,
    }
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        subscribers[patches.SCHEDULERS] = step_schedulers
    with ExitStack() as blocks:
        blocks.enter_context(patches.subscribed(trainer, subscribers))
        for patch, around in ((patches.EARLY_STOP, stop_early), (patches.RANKING, rank)):
            for callback in patch.owners(trainer):
                if (monitor := getattr(callback, "monitor", None)) is not None:
                    blocks.enter_context(patches.subscribed(trainer, {patch: partial(around, monitor)}, only=callback))
        return blocks.pop_all()
