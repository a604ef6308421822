"""Fetches a `Loop`'s batches, and tells the run's features of that."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_ballast.core import Run
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.plain.host import LoopHost
from lightning_ballast.hosts.plain.skipping import LoopSkipping
from lightning_ballast.hosts.plain.stepping import Stepping


class Fetching:
    """One run's fetches, which are all made in the thread that has opened the loop."""

    def __init__(self, run: Run, host: LoopHost, stepping: Stepping) -> None:
        self._run, self._host, self._stepping = run, host, stepping
        self._thread = threading.get_ident()
        self.is_position_known = False
        """Whether the last training batch was one of counted epochs."""

    def one_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The batches of a loader whose position is the user's business."""
        host, iterator = self._host, None
        signs_of_training, has_counted_epochs = (torch.is_grad_enabled(), host.module.training), host.epoch is not None
        if not (all if has_counted_epochs else any)(signs_of_training):  # This is validation data.
            self._stepping.note_evaluation()
            for batch in loader:
                yield batch
                self._stepping.note_evaluation()
            return
        while True:
            self.check_caller()
            if not has_counted_epochs:  # Otherwise this may be amid the user's code for an epoch's end.
                self._stepping.pass_the_safe_point()
            try:
                with self.waiting(is_first=iterator is None):
                    iterator = iter(loader) if iterator is None else iterator
                    if not has_counted_epochs and self._run.use(LoopSkipping).skip_if_due(iterator.__next__):
                        continue
                    batch = next(iterator)
            except StopIteration:
                return
            self.is_position_known = False
            self._run.steps.see_data(batch)
            yield batch

    def check_caller(self) -> None:
        if self._host.run is not self._run:
            raise ConfigurationError(
                "These batches are from before `loop.load`, or from before the end of the `with` block. Ask an open "
                "loop for them again."
            )
        if threading.get_ident() != self._thread:
            raise ConfigurationError(
                "`loop.batches` is read in another thread than the loop's. Put it around whatever fetches ahead, "
                "as in `loop.batches(prefetcher(loader))`."
            )

    @contextmanager
    def waiting(self, *, is_first: bool) -> Iterator[None]:
        """Announces a wait for data. That for an epoch's first batch includes the start of the workers."""
        activity = self._host.activity
        if not self._host.in_step:
            activity.enter("between steps")
        with activity.during("epoch change" if is_first else "data"):
            if is_first:
                activity.enter("data")
            yield
