"""The random generators in the workers of a stream or a validation, which the main process can neither read nor set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_ballast.callbacks.resume.setting_up import may_set_itself_up
from lightning_ballast.core.generators import (
    GLOBAL_GENERATORS,
    derive,
    fingerprint,
    host_state,
    is_on_the_host,
    set_host_state,
    set_seed_of,
    state_of,
)
from lightning_ballast.core.held_generators import HeldGenerators
from lightning_ballast.core.loader_workers import around_each_pass, before_each_later_pass, end_workers

_FIRST_PASS = -1


class PersistentWorkers:
    """Seeds their generators for each pass but the first, so that none depends on how much the earlier ones drew.

    Generators that are alike once the workers have started stay so, since the workers may rely on one shuffle.
    """

    def __init__(self) -> None:
        self._seed = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._iterators: WeakSet[Any] = WeakSet()
        """Those whose workers were started here."""

    def set_pass(self, seed: int | None) -> None:
        self._seed.fill_(_FIRST_PASS if seed is None else seed)

    def read(self, loader: Any, seed: int) -> Iterator[Any]:
        """One pass. Workers that it starts get `seed`, so they are the same in whichever pass that happens."""
        # torchdata may have started some for its state. Any others are from a look at the loader before `fit`.
        if loader._iterator not in self._iterators and not getattr(loader, "_initial_iter_for_state_dict", False):
            loader._iterator = None
        with self._starting(loader, seed) if loader._iterator is None else nullcontext():
            batches = (batch for batch in loader)
            first = list(islice(batches, 1))  # Some loaders start their workers only now.
        while first:
            yield first.pop()
        yield from batches

    def iterate(self, stock: Callable[[Any], Any], loader: Any, seed: int) -> Any:
        """Like `read`, but in place of `DataLoader.__iter__`."""
        if loader._iterator in self._iterators:
            return stock(loader)
        end_workers(loader._iterator)  # They are from the sanity check.
        loader._iterator = None
        with self._starting(loader, seed, spares_set_ups=True):
            return stock(loader)

    @contextmanager
    def _starting(self, loader: Any, seed: int, *, spares_set_ups: bool = False) -> Iterator[None]:
        own = {"worker_init_fn": loader.worker_init_fn, "generator": loader.generator}
        seed = derive(seed, loader.generator and loader.generator.initial_seed())
        loader.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        loader.worker_init_fn = partial(_start_worker, self._seed, loader.worker_init_fn, spares_set_ups)
        try:
            yield
        finally:
            vars(loader).update(own)
        if loader._iterator is not None:
            self._iterators.add(loader._iterator)


class ValidationWorkers:
    """Seeds the persistent workers of any loader for each validation. Others get a seed from the global generator."""

    @cached_property
    def _workers(self) -> PersistentWorkers:
        return PersistentWorkers()

    def seeded(self, first_seed: int, seed: int, training_loaders: list[Any]) -> AbstractContextManager[None]:
        """The first seed is the same for all validations."""

        def iterate(stock: Callable[[Any], Any], loader: Any) -> Any:
            if not loader.persistent_workers or any(loader is each for each in training_loaders):
                return stock(loader)
            self._workers.set_pass(seed)
            return self._workers.iterate(stock, loader, first_seed)

        return around_each_pass(iterate)


def _start_worker(
    seed: torch.Tensor, users_own: Callable[[int], None] | None, spares_set_ups: bool, number: int
) -> None:
    if users_own is not None:
        users_own(number)
    if (worker := get_worker_info()) is None:  # It is a thread, and shares the main process's generators.
        return
    dataset = worker.dataset.dataset if isinstance(worker.dataset, WithRandomState) else worker.dataset
    held, generators = HeldGenerators({"dataset": dataset}), list(GLOBAL_GENERATORS)
    # A split that it draws on its first use must be the one that it would draw without Ballast.
    if not (spares_set_ups and may_set_itself_up(dataset, held)):
        generators += held.by_name().values()
    at_start = [(each, fingerprint(state_of(each))) for each in generators if is_on_the_host(each)]

    def seed_the_pass() -> None:
        if (of_the_pass := int(seed)) != _FIRST_PASS:
            for generator, state in at_start:
                set_seed_of(generator, derive(of_the_pass, state))

    seed_the_pass()
    before_each_later_pass(seed_the_pass)


class WithRandomState(IterableDataset[Any]):
    """torchdata saves the state of each worker's dataset, and this adds that worker's generators to it."""

    def __init__(self, dataset: Any) -> None:
        vars(self).update(dataset=dataset, held=None)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` can take this for the user's dataset."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.dataset, name, value)

    def state_dict(self) -> dict[str, Any]:
        held = vars(self)["held"] = self.held or HeldGenerators({"dataset": self.dataset})
        return {"dataset": self.dataset.state_dict(), "random": host_state(), "generators": held.states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state["dataset"])
        HeldGenerators({"dataset": self.dataset}).restore(state.get("generators", {}))
        set_host_state(state["random"])
