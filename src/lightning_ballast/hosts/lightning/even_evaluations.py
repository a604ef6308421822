"""Gives all ranks the same number of batches in an evaluation, and keeps the extra ones out of its results."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.setup import group_of
from lightning_ballast.state.metrics import find_metrics
from lightning_ballast.strategy import Group

_SUMS = ("value", "cumulated_batch_size")
"""Lightning replaces these tensors of a logged value, and never writes to them."""


@contextmanager
def evening_out(trainer: Any, is_uneven: Callable[[Any], bool]) -> Iterator[None]:
    """Inside the block, a rank that has come to the end of such a loader repeats its first batch until all have."""
    with ExitStack() as blocks:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            subscribers: patches.Subscribers = {patches.EVALUATION_RESET: partial(_reset, trainer, loop, is_uneven)}
            subscribers[patches.EVALUATION_BATCH] = partial(_run_batch, trainer, loop)
            blocks.enter_context(patches.subscribed(trainer, subscribers, only=loop))
        subscribers = {patches.PREDICTION_RESET: partial(_reset, trainer, trainer.predict_loop, is_uneven)}
        subscribers[patches.PREDICTION_BATCH] = partial(_predict_batch, trainer, trainer.predict_loop)
        blocks.enter_context(patches.subscribed(trainer, subscribers))
        yield


class _Filled:
    """A loader with as many batches as it has on any rank."""

    def __init__(self, loader: Any, group: Group) -> None:
        self._loader, self._group = loader, group
        self.own_batches = math.inf

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        batches, spare = (batch for batch in self._loader), list[Any]()
        for number in count():
            own = list(islice(batches, 1))
            spare = spare or copy.deepcopy(own)  # A step may change its batch.
            goes_on, lacks_a_batch = self._group.any([bool(own), not spare])
            if not goes_on:
                return
            if lacks_a_batch:
                raise ConfigurationError(
                    "The data of this evaluation gives some ranks no batch at all, and the others would wait for them. "
                    "Split it into at least as many shards as there are ranks, none of them empty."
                )
            if not own:
                self.own_batches = min(self.own_batches, number)
            yield (own or copy.deepcopy(spare)).pop()


def _reset(trainer: Any, loop: Any, is_uneven: Callable[[Any], bool], reset: Callable[[], None]) -> None:
    """Only the iterator that Lightning makes now gets the stand-ins, so a look at the loaders needs no other rank."""
    combined = loop._combined_loader
    loaders = combined._flattened
    combined._flattened = [_Filled(each, group_of(trainer)) if is_uneven(each) else each for each in loaders]
    try:
        reset()
    finally:
        combined._flattened = loaders


def _is_a_filler(loop: Any, number: int, loader_index: int) -> bool:
    combined = loop._combined_loader
    loader = combined._iterator.iterables[loader_index] if combined._mode == "sequential" else None
    return isinstance(loader, _Filled) and number >= loader.own_batches


def _predict_batch(trainer: Any, loop: Any, run: Callable[..., None], batch: Any, number: int, *rest: Any) -> None:
    """A filler goes past the batch's hooks, since a writer of predictions would store it."""
    if not _is_a_filler(loop, number, index := rest[0]):
        run(batch, number, *rest)
        return
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), index)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=index)
    arguments = loop._build_kwargs(batch, number, index if loop.num_dataloaders > 1 else None)
    trainer.strategy.predict_step(*loop._build_step_args_from_hook_kwargs(arguments, "predict_step"))


def _run_batch(trainer: Any, loop: Any, run: Callable[..., None], batch: Any, number: int, *rest: Any) -> None:
    if not _is_a_filler(loop, number, rest[0]):
        run(batch, number, *rest)
        return
    marks = {tally: tally.mark() for tally in find_metrics(trainer.lightning_module, trainer.callbacks).values()}
    sums = [(item, {name: vars(item)[name] for name in vars(item).keys() & _SUMS}) for item in loop._results.values()]
    run(batch, number, *rest)
    for item, before in sums:
        vars(item).update(before)
    for tally, mark in marks.items():
        tally.rewind(mark)
