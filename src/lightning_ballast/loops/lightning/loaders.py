"""Puts stand-ins in place of a Trainer's training loaders. `trainer.train_dataloader` still shows the loaders."""

from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler

from lightning_ballast.loops.lightning import patches


class TrainingLoaders:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fit: Any = trainer.fit_loop
        self.stand_ins: list[Any] = []
        self.lightnings_states: list[Any] = []
        """What Lightning has loaded for the loaders that have a `state_dict`. These are rank 0's."""
        self._put_back = ExitStack()

    @property
    def accumulation(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    def may_share_out(self) -> bool:
        """Whether the user leaves it to the Trainer to give each rank its share of the samples."""
        return self._trainer._accelerator_connector.use_distributed_sampler

    @property
    def has_prefetched(self) -> bool:
        return bool(getattr(self._fit._data_fetcher, "batches", ()))

    def are_due_for_a_reload(self, epochs_since_made: int) -> bool:
        return 0 < self._trainer.reload_dataloaders_every_n_epochs <= epochs_since_made

    def start_reading(self, read_before: list[bool]) -> None:
        """`read_before` tells for each loader whether it has come to its end in this epoch already."""
        iter(self._fit._data_fetcher)
        iterator = self._fit._combined_loader._iterator
        if self._fit._combined_loader._mode == "max_size_cycle":
            iterator._consumed = [now or before for now, before in zip(iterator._consumed, read_before, strict=True)]

    @contextmanager
    def replaced(self, make: Callable[[Any, Any, int], Any]) -> Iterator[None]:
        """`make` gets a loader as given, as Lightning would use it, and its number. Its result needs a `close`."""
        given: list[Any] = []
        shown: list[Any] = []

        def prepare(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
            # Lightning cannot add its own sampler to an endless one, or to most batch samplers of the user's.
            is_plain = type(getattr(loader, "batch_sampler", None)) in (BatchSampler, type(None))
            is_plain &= isinstance(getattr(loader, "sampler", ()), Sized)
            shown.append(stock(loader, *args, **kwargs) if is_plain else loader)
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
            self.lightnings_states = self.lightnings_states or states
            with patches.subscribed(self._trainer, {patches.LOADER: prepare}):
                stock()
            if (combined := fit._combined_loader) is not None:
                self.stand_ins = list(combined.flattened)
                combined._iterables = combined._spec.unflatten(shown)
                self._put_back.callback(setattr, combined, "flattened", list(given))
                for stand_in in self.stand_ins:
                    self._put_back.callback(stand_in.close)

        with self._put_back, patches.subscribed(self._trainer, {patches.TRAINING_DATA: setup_data}):
            yield
