"""Reads a `Loop`'s training data epoch by epoch, and goes on where a checkpoint has left off."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NoReturn

from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import sized_len

from lightning_ballast.classes import is_a
from lightning_ballast.core import Run
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.plain import user_state
from lightning_ballast.hosts.plain.fetching import Fetching
from lightning_ballast.hosts.plain.host import LoopHost
from lightning_ballast.hosts.plain.planning import Accumulate, LoopAccumulation
from lightning_ballast.hosts.plain.resuming import LoopLoaders, LoopResuming
from lightning_ballast.hosts.plain.skipping import LoopSkipping
from lightning_ballast.hosts.plain.stepping import Stepping
from lightning_ballast.state.parts import mark_parameters
from lightning_ballast.strategy.versions import require


class Epochs:
    """One run's epochs. It tells the resumer of the same moments as a Trainer does, and in the same order.

    The epochs of a run are numbered through all calls. Each call gives those from the last call's limit to its own, so
    a restarted script passes over the calls that lie behind it.
    """

    def __init__(
        self, run: Run, host: LoopHost, state: Mapping[str, Any], stepping: Stepping, fetching: Fetching
    ) -> None:
        self._run, self._host, self._state, self._stepping, self._fetching = run, host, state, stepping, fetching
        self._place, self._loaders = run.use(LoopResuming), run.use(LoopLoaders)
        self._skipping = run.use(LoopSkipping)
        self._accumulation = run.use(LoopAccumulation)
        self._loader: Any = None
        self._device: Any = None
        self._limit: float = 0
        self._has_run_out = self._has_even_ranks = self._is_open = self._must_restore = self._has_failed = False
        self._put_backs: list[Callable[[], None]] = []
        """They undo the user's code that a restart runs a second time."""
        self._untouched: list[Any] = []
        """The batch that the user holds, until a step begins or the next is fetched."""
        self.gives_between_steps = False
        """Whether the user is amid a batch that was fetched between two steps. It may serve several steps."""
        run.cleanup.callback(self._let_go)

    def flat(self, loader: Any, limit: float, accumulate: Accumulate) -> Iterator[Any]:
        for _, batches in self.nested(loader, limit, accumulate, is_flat=True):
            yield from batches

    def nested(
        self, loader: Any, limit: float, accumulate: Accumulate, *, is_flat: bool = False
    ) -> Iterator[tuple[int, Iterator[Any]]]:
        """Gives each epoch with its batches. Unless it `is_flat`, the user's code runs at each one's start and end."""
        host, place = self._host, self._place
        self._fetching.check_caller()
        self._accumulation.check(accumulate)
        if accumulate != "auto":
            self._loaders.batches_in_a_step = self._loaders.batches_in_a_step or accumulate or 1
        self._undo_repeated_code()
        if host.step >= host.max_steps:
            if host.step == host.run_start["step"]:
                self._expect_repeated_code()
            return
        self._begin_call(loader, limit)
        while (epoch := place.epoch) < limit:
            if not self._is_open:
                self._begin_epoch(runs_users_code=not is_flat)
            batches = self._batches(epoch)
            size = self._accumulation.planned if accumulate == "auto" else accumulate
            self._skipping.batches_in_a_step = size or 1
            yield epoch, batches if size is None else _in_groups(batches, size)
            self._fetching.check_caller()
            if host.step >= host.max_steps or self._limit != limit:
                return
            if place.epoch == epoch:
                self._leave_epoch()
            self._has_run_out = place.epoch >= limit
            if not self._has_run_out:  # Otherwise the user's code after this call may still belong to the last step.
                self._stepping.pass_the_safe_point()

    def note_a_step(self) -> None:
        """Call it when a step begins. An undoing that came later would take that step back too."""
        self._undo_repeated_code()
        self._untouched.clear()

    def name_the_samples(self, error: Exception) -> None:
        """Lets the resumer add a note to an exception from a step, which the user's code runs."""

        def fail() -> NoReturn:
            raise error

        traceback = error.__traceback__
        if self._loader is not None:
            with suppress(Exception):
                self._loaders.around_a_batch(fail)
        error.__traceback__ = traceback

    def _begin_call(self, loader: Any, limit: float) -> None:
        place, earlier = self._place, self._limit
        given, device = loader, None
        if is_a(loader, "_FabricDataLoader"):  # It would count the epochs by itself, from 0 after each restart.
            require(loader, "_dataloader")
            loader, device = loader._dataloader, loader.device
        if limit <= earlier and (self._has_run_out or (self._loader is not None and loader is not self._loader)):
            raise ConfigurationError(
                f"An earlier call has asked for {earlier} epochs, so this one, with {limit}, has none of its own. The "
                "epochs count from the start of the run: give each call a larger number, or run code between the "
                "epochs with `for epoch, batches in loop.epochs(loader, n):`."
            )
        saved_as = [name for name, value in self._state.items() if value is given or value is loader]
        if saved_as and place.resumer is not None:
            raise ConfigurationError(
                f"ExactResume keeps the position in the training data, so take `state[{saved_as[0]!r}]` out."
            )
        if limit > earlier > place.epoch:  # The user has left the earlier call with `break`.
            self._leave_epoch()
            place.epoch = int(earlier)
        self._limit = self._host.max_epochs = limit
        self._has_run_out, self._device = False, device
        self._fetching.is_position_known = True
        if place.epoch + place.is_inside_epoch > limit:
            self._expect_repeated_code()
        elif loader is not self._loader:
            self._use(loader, keeps_its_position=bool(saved_as))

    def _use(self, loader: Any, *, keeps_its_position: bool) -> None:
        place, resumer, is_first = self._place, self._place.resumer, self._loader is None
        if self._accumulation.is_planned:
            self._loaders.batches_in_a_step = self._accumulation.plan(loader)
        goes_on = is_first and resumer is not None and resumer.saved_progress() is not None
        self._must_restore |= goes_on
        self._loader = loader
        self._tell_the_samplers()
        self._loaders.use(loader)
        self._has_even_ranks = len(set(self._host.group.gather_objects(self._measure()))) == 1
        if goes_on and resumer is not None:
            place.go_to(resumer.place_data(place.progress()))
        elif not keeps_its_position:  # Nothing knows the position, so the epoch starts again.
            place.batches = 0
            place.is_inside_epoch &= resumer is None

    def _begin_epoch(self, *, runs_users_code: bool) -> None:
        place = self._place
        self._host.epoch = place.epoch
        if place.batches:
            self._host.batch_in_epoch = place.batches - 1
        self._tell_the_samplers()
        if not place.is_inside_epoch:
            self._restore_running_state()
        place.reach("epoch start", replace(place.progress(), stage="before_epoch", batches=0))
        if place.is_inside_epoch and runs_users_code:
            self._expect_repeated_code()

    def _open_epoch(self) -> None:
        """Comes after the user's code at the epoch's start, which may change the data."""
        place, resumes = self._place, self._place.is_inside_epoch
        self._is_open = place.is_inside_epoch = True
        self._measure()
        if resumes:
            self._undo_repeated_code()
            self._restore_running_state()
        if place.resumer is None:
            self._loaders.start_reading([False])
        else:
            place.resumer.open_data(place.epoch, resumes=resumes)
        place.reach("first batch")

    def _batches(self, epoch: int) -> Iterator[Any]:
        host, place, stepping = self._host, self._place, self._stepping
        may_be_empty = place.is_inside_epoch
        try:
            yield from list(self._untouched)  # The user has left an earlier call before its step.
            while place.epoch == epoch:
                self._fetching.check_caller()
                self._untouched.clear()
                if is_first := not self._is_open:
                    with self._fetching.waiting(is_first=True):
                        self._open_epoch()
                else:
                    place.reach("next batch")
                # An epoch's own end comes first, unless the other ranks may go on with a step.
                if not (self._has_even_ranks and place.batches == host.epoch_length):
                    if host.step >= host.max_steps:
                        return
                    stepping.pass_the_safe_point()
                try:
                    with self._fetching.waiting(is_first=is_first):
                        if self._skipping.skip_if_due(self._fetch):
                            continue
                        batch = self._fetch()
                except StopIteration:
                    if is_first and not may_be_empty:
                        raise _no_batches(self._loader, epoch) from None
                    self._end_epoch()
                    return
                if host.step >= host.max_steps:  # The data is longer than its length.
                    return
                self._run.steps.see_data(batch)
                self._accumulation.fetched = self._run.steps.weigh(batch)
                self._untouched = [] if host.in_step else [batch]
                self._fetching.is_position_known, self.gives_between_steps = True, not host.in_step
                yield batch
        finally:
            self.gives_between_steps = False

    def _fetch(self) -> Any:
        host, loaders = self._host, self._loaders
        if self._has_failed:  # The iterator would tell of an end, and the rest of the epoch would be lost.
            raise ConfigurationError(
                f"The training data has raised an exception in epoch {host.epoch}, and cannot be read on. Catch that "
                "in the dataset, or resume from a checkpoint."
            )
        if self._place.batches >= self._accumulation.most_batches:
            raise StopIteration
        self._has_failed = True
        # Inside a step, `name_the_samples` comes for any exception.
        batch = next(loaders.iterator) if host.in_step else loaders.around_a_batch(next, loaders.iterator)
        self._has_failed = False
        host.batch_in_epoch = self._place.batches
        self._place.count_a_batch()
        batch = host.hand_over(batch)
        return batch if self._device is None else move_data_to_device(batch, self._device)

    def _leave_epoch(self) -> None:
        """Ends an epoch whose batches the user has not read to their end."""
        if not self._is_open:
            self._open_epoch()
        self._untouched.clear()
        self._end_epoch()

    def _end_epoch(self) -> None:
        place = self._place
        if not self._host.in_step:  # The user has left out the last batches, and may save next.
            place.count_batches_as_used()
        place.reach("epoch end")
        self._is_open = self._has_failed = self.gives_between_steps = place.is_inside_epoch = False
        place.epoch, place.batches = place.epoch + 1, 0
        self._loaders.iterator = iter(())

    def _restore_running_state(self) -> None:
        if self._must_restore and self._place.resumer is not None:
            self._must_restore = False
            self._place.resumer.restore_running_state()

    def _expect_repeated_code(self) -> None:
        """The user's code that follows has run before the restart too, and must change nothing twice."""
        self._put_backs = [user_state.mark(self._state, self._host.optimizers), mark_parameters(self._run.adapter)]

    def _undo_repeated_code(self) -> None:
        while self._put_backs:
            self._put_backs.pop()()

    def _let_go(self) -> None:
        """The user's `Loop` outlives the run, and must keep neither a loader's workers nor the copies alive."""
        self._loaders.iterator, self._untouched, self._put_backs = iter(()), [], []

    def _measure(self) -> float:
        length = sized_len(self._loaders.read)
        self._host.epoch_length = min(math.inf if length is None else length, self._accumulation.most_batches)
        return self._host.epoch_length

    def _tell_the_samplers(self) -> None:
        """Tells those the epoch that a Trainer tells."""
        holders = self._loader, getattr(self._loader, "batch_sampler", None)
        samplers = [getattr(holder, "sampler", None) for holder in holders]
        for sampler in {id(each): each for each in samplers}.values():
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(self._place.epoch)


def _in_groups(batches: Iterator[Any], size: int) -> Iterator[Iterator[Any]]:
    """Each but the first of a group is fetched when its turn comes, and so has its own seed, as under a Trainer."""
    for first in batches:
        yield chain([first], islice(batches, size - 1))


def _no_batches(loader: Any, epoch: int) -> ConfigurationError:
    return ConfigurationError(
        f"The {type(loader).__name__} has no batch for epoch {epoch}. An iterator can be read only once, so for "
        "several epochs give what makes it, such as the DataLoader."
    )
