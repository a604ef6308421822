"""A Trainer's batches on their way to the model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Batches
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.lightning.packages import overrides
from lightning_ballast.hosts.lightning.setup import data_share
from lightning_ballast.patching import unpatched
from lightning_ballast.strategy.batches import batch_length
from lightning_ballast.strategy.versions import importing

_STEP_METHODS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class TrainerBatches(Batches):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    @override
    def are_for_training(self) -> bool:
        return self._trainer.training

    @override
    def cast(self, batch: Any) -> Any:
        return unpatched(self._trainer.precision_plugin.convert_input)(batch)

    @override
    def fetched_by_hand(self) -> list[str]:
        module, steps = self._trainer.lightning_module, _STEP_METHODS[self._trainer.state.fn or "fit"]
        return [s for s in steps if is_param_in_hook_signature(getattr(module, s), "dataloader_iter", explicit=True)]

    @override
    def each_loaders_part(self, batch: Any, change: Callable[[Any], Any]) -> Any:
        """Unless it takes them in turn, Lightning packs the batches of several loaders into one, shaped like them."""
        loop = self._trainer._active_loop
        if loop is None or (combined := loop._combined_loader) is None:
            return change(batch)
        if combined._mode == "sequential":
            return change(batch)
        try:
            parts = combined._spec.flatten_up_to(batch)
        except ValueError:  # a transfer hook has merged them
            return change(batch)
        return combined._spec.unflatten([None if part is None else change(part) for part in parts])

    @override
    @contextmanager
    def training_sample(self, max_samples: int | None) -> Iterator[Iterator[Any]]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # The first batch may be the sanity check's, and the transfer hooks ask the Trainer what it is doing.
        stage, trainer.training = trainer.state.stage, True
        try:
            with isolate_rng():
                batches = map(module._on_before_batch_transfer, sample_batches(trainer, max_samples))
                yield map(trainer.strategy.batch_to_device, batches)
        finally:
            trainer.state.stage = stage


# MERGED: Reads the training data beside the run, without disturbing it.

with importing("this release of Lightning"):
    from lightning.pytorch.utilities._pytree import _tree_flatten

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def sample_batches(trainer: Trainer, max_samples: int | None) -> Iterator[Any]:
    """This rank's share of each training loader, as it yields it."""
    loaders = trainer.fit_loop._data_source.dataloader()
    flat = loaders.flattened if is_a(loaders, "CombinedLoader") else _tree_flatten(loaders)[0]
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]  # type: ignore[attr-defined]
    if len(flat) > 1 and (hooks := [hook for hook in _TRANSFER_HOOKS for owner in owners if overrides(owner, hook)]):
        raise ConfigurationError(
            f"Fitting reads the {len(flat)} training loaders one by one, but `{hooks[0]}` expects their batches "
            "together. Give the mean and the std, or move that work into the datasets."
        )
    for loader in flat:
        yield from (_shared_exactly if _can_be_shared(trainer, loader) else _as_it_comes)(trainer, loader, max_samples)


def _can_be_shared(trainer: Trainer, loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        return False
    same_on_all_ranks = trainer.world_size == 1 or trainer._accelerator_connector.use_distributed_sampler
    kind = type(loader.sampler)
    return kind is DistributedSampler or (kind in (SequentialSampler, RandomSampler) and same_on_all_ranks)


def _shared_exactly(trainer: Trainer, loader: DataLoader[Any], max_samples: int | None) -> Iterator[Any]:
    """The same samples on any number of ranks, each once: a DistributedSampler repeats some to even out the shares."""
    rank, ranks = data_share(trainer)
    order = torch.randperm(len(loader.dataset), generator=torch.Generator().manual_seed(0))  # type: ignore[arg-type]
    mine = order[:max_samples].sort().values[rank::ranks].tolist()
    options = {name: getattr(loader, name) for name in ("batch_size", "num_workers", "collate_fn", "worker_init_fn")}
    yield from DataLoader(loader.dataset, sampler=mine, **options)


def _as_it_comes(trainer: Trainer, loader: Any, max_samples: int | None) -> Iterator[Any]:
    if isinstance(loader, Iterator):
        raise ConfigurationError(
            f"The training data is a {type(loader).__name__}, which can be read only once, so it cannot be fitted "
            "beforehand. Use a DataLoader, or give the mean and the std."
        )
    position = copy.deepcopy(loader.state_dict()) if hasattr(loader, "load_state_dict") else None
    samples = 0
    for batch in loader:
        yield batch
        samples += (batch_length(batch) or 1) * data_share(trainer)[1]
        if max_samples is not None and samples >= max_samples:
            break
    if position is not None:
        loader.load_state_dict(position)
