"""Arranges Lightning's own callbacks and schedulers, so that a resume neither repeats nor loses their work."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_ballast.classes import is_a
from lightning_ballast.loops.lightning.packages import overrides
from lightning_ballast.patching import intercepted


@contextmanager
def keeping_schedules(trainer: Any) -> Iterator[None]:
    """Undoes what the block does to the learning rates, to all that sets them, and to what is frozen."""
    keepers = [config.scheduler for config in trainer.lr_scheduler_configs]
    keepers += [callback for callback in trainer.callbacks if is_a(callback, "BaseFinetuning", "LayerFreezer")]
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


@contextmanager
def saving_after_the_modules_hook(trainer: Any) -> Iterator[None]:
    """`ModelCheckpoint` comes before the module's `on_train_batch_end`, whose work a resume would never make up."""
    waiting: list[Callable[[], None]] = []

    def wait(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(hook, *args, **kwargs))

    def call_then(go_on: Callable[[], None]) -> None:
        while waiting:
            waiting.pop(0)()
        go_on()

    with ExitStack() as patches:
        if overrides(trainer.lightning_module, "on_train_batch_end"):
            for saver in trainer.checkpoint_callbacks:
                patches.enter_context(intercepted(saver, "on_train_batch_end", wait))
            patches.enter_context(intercepted(trainer._logger_connector, "on_batch_end", call_then))
        yield
