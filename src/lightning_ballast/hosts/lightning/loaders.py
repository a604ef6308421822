"""Puts stand-ins in place of a Trainer's training loaders. `trainer.train_dataloader` still shows the loaders."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast.core import Loaders
from lightning_ballast.core.generators import fingerprint, host_state, putting_generators_back, set_host_state
from lightning_ballast.hosts.lightning import patches


class TrainingLoaders(Loaders):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fit: Any = trainer.fit_loop
        self.making, self.loaded_states = (0, None), []
        self._put_back = ExitStack()

    @property
    @override
    def accumulation(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    @override
    def may_share_out(self) -> bool:
        return self._trainer._accelerator_connector.use_distributed_sampler

    @property
    @override
    def has_prefetched(self) -> bool:
        return bool(getattr(self._fit._data_fetcher, "batches", ()))

    @override
    def are_due_for_a_reload(self, epochs_since_made: int) -> bool:
        return 0 < self._trainer.reload_dataloaders_every_n_epochs <= epochs_since_made

    @override
    def start_reading(self, read_before: list[bool]) -> None:
        iter(self._fit._data_fetcher)
        iterator = self._fit._combined_loader._iterator
        if self._fit._combined_loader._mode == "max_size_cycle":
            iterator._consumed = [now or before for now, before in zip(iterator._consumed, read_before, strict=True)]

    @override
    def set_batches_done(self, batches: int) -> None:
        count = self._fit.epoch_loop.batch_progress.current
        self._fit._data_fetcher.fetched += batches - count.ready
        count.ready = count.started = count.processed = count.completed = batches

    @override
    def make(self, epoch: int, random_state: dict[str, Any] | None) -> None:
        epochs = self._fit.epoch_progress.current
        with putting_generators_back(torch.device("cpu")), ExitStack() as afterwards:
            afterwards.callback(epochs.load_state_dict, epochs.state_dict())
            epochs.processed = epochs.completed = epoch
            self._fit._combined_loader = None
            if random_state is not None:
                set_host_state(random_state)
            self._fit.setup_data()

    @override
    def other_data(self) -> tuple[Any, Any]:
        return self._trainer.val_dataloaders, self._trainer.datamodule

    @override
    @contextmanager
    def replaced(self, make: Callable[[Any, Any, int], Any], can_share_out: Callable[[Any], bool]) -> Iterator[None]:
        given: list[Any] = []
        shown: list[Any] = []

        def prepare(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                shown.append(stock(loader, *args, **kwargs))
            except Exception:  # Lightning cannot rebuild a loader with an endless sampler, nor many others.
                if not can_share_out(loader):
                    raise
                shown.append(loader)
            given.append(loader)
            return make(loader, shown[-1], len(given) - 1)

        def setup_data(stock: Callable[[], None]) -> None:
            fit = self._fit
            if fit._combined_loader is not None and not fit._should_reload_train_dl:
                return
            self._put_back.close()
            given.clear()
            shown.clear()
            states, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
            self.loaded_states = self.loaded_states or states
            before = host_state()
            with patches.subscribed(self._trainer, {patches.LOADER: prepare}):
                stock()
            has_drawn = any(fingerprint(before[key]) != fingerprint(now) for key, now in host_state().items())
            self.making = self._trainer.current_epoch, before if has_drawn else None
            if (combined := fit._combined_loader) is not None:
                combined._iterables = combined._spec.unflatten(shown)
                self._put_back.callback(setattr, combined, "flattened", list(given))

        with self._put_back, patches.subscribed(self._trainer, {patches.TRAINING_DATA: setup_data}):
            yield
