"""Announces what a Trainer is busy with outside the step, where Lightning has no hook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.core.activity import Activity
from lightning_ballast.loops.lightning import patches


def announcing(trainer: Trainer, activity: Activity) -> AbstractContextManager[None]:
    """The data's time starts at the fetch itself, since the gap between two batches also holds logging and saves."""
    before_the_fetch = None

    def begin(name: str, work: Callable[..., Any], *args: Any) -> Any:
        activity.enter(name)
        return work(*args)

    def inside(name: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with activity.during(name):
            return work(*args, **kwargs)

    def begin_fetch(go_on: Callable[..., None], *args: Any) -> None:
        nonlocal before_the_fetch
        before_the_fetch = activity.current
        begin("data", go_on, *args)

    def end_fetch(go_on: Callable[[], None]) -> None:
        go_on()
        if before_the_fetch == "forward":  # `training_step` takes `dataloader_iter`. Otherwise the transfer counts too.
            activity.enter("forward")

    subscribers: patches.Subscribers = {
        patches.EPOCH_START: begin_fetch,  # The loader's workers start there.
        patches.BEFORE_FETCH: begin_fetch,
        patches.AFTER_FETCH: end_fetch,
        patches.EVALUATION: partial(inside, "validation data"),
        patches.EVALUATION_BATCH: partial(inside, "validation"),
        patches.EVALUATION_END: partial(begin, "validation end"),
        patches.EPOCH_END: partial(begin, "epoch change"),
        patches.TRAINING_END: partial(begin, "training end"),
        patches.SAVE: partial(inside, "saving"),
    }
    return patches.subscribed(trainer, subscribers if activity.subscribers else {})
