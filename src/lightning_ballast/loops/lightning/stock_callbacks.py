"""Arranges Lightning's own callbacks and schedulers, so that a resume neither repeats nor loses their work."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning_ballast.classes import is_a
from lightning_ballast.core import Feature
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.packages import overrides


@contextmanager
def keeping_schedules(trainer: Any) -> Iterator[None]:
    """Undoes what the block does to the learning rates, to all that sets them, and to what is frozen."""
    keepers = [config.scheduler for config in trainer.lr_scheduler_configs]
    keepers += [each for each in trainer.callbacks if is_a(each, "BaseFinetuning")]
    keepers += [each for each in trainer.callbacks if isinstance(each, Feature) and each.freezes]
    states = [copy.deepcopy(keeper.state_dict()) for keeper in keepers]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    yield
    for keeper, state in zip(keepers, states, strict=True):
        keeper.load_state_dict(state)
    for group, values in zip(groups, settings, strict=True):
        group.update(values)


@contextmanager
def ranking_savers_first(trainer: Any) -> Iterator[None]:
    """A periodic checkpoint must know what a saver that ranks by a metric has made of the same moment."""
    callbacks, savers = trainer.callbacks, trainer.checkpoint_callbacks
    places = [index for index, callback in enumerate(callbacks) if callback in savers]
    ranking_first = sorted(savers, key=lambda saver: getattr(saver, "monitor", None) in (None, "step", "epoch"))
    for place, saver in zip(places, ranking_first, strict=True):
        callbacks[place] = saver
    try:
        yield
    finally:
        for place, saver in zip(sorted(map(callbacks.index, savers)), savers, strict=True):
            callbacks[place] = saver


def saving_after_the_modules_hook(trainer: Any) -> AbstractContextManager[None]:
    """`ModelCheckpoint` comes before the module's `on_train_batch_end`, whose work a resume would never make up."""
    waiting: list[Callable[[], None]] = []

    def wait(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(hook, *args, **kwargs))

    def call_then(go_on: Callable[[], None]) -> None:
        while waiting:
            waiting.pop(0)()
        go_on()

    if not overrides(trainer.lightning_module, "on_train_batch_end"):
        return nullcontext()
    return patches.subscribed(trainer, {patches.SAVER_AT_BATCH_END: wait, patches.AFTER_BATCH_HOOKS: call_then})
