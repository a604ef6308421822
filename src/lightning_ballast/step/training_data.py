"""Reads the training data beside the run, without disturbing it."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities._pytree import _tree_flatten
from lightning.pytorch.utilities.data import _extract_batch_size
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.frameworks import is_a
from lightning_ballast.strategy import data_share


def each_loaders_part(trainer: Trainer, batch: Any, change: Callable[[Any], Any]) -> Any:
    """In training, Lightning packs the batches of several loaders into one, shaped like the loaders."""
    combined: Any = trainer.fit_loop._combined_loader
    if not trainer.training or combined is None or combined._spec.is_leaf():
        return change(batch)
    parts = combined._spec.flatten_up_to(batch)
    return combined._spec.unflatten([None if part is None else change(part) for part in parts])


def batch_length(batch: Any) -> int | None:
    """That of its first tensor."""
    return next(filter(None, _extract_batch_size(batch)), None)


def sample_batches(trainer: Trainer, max_samples: int | None) -> Iterator[Any]:
    """This rank's share of each training loader, as it yields it."""
    loaders = trainer.fit_loop._data_source.dataloader()
    for loader in loaders.flattened if is_a(loaders, "CombinedLoader") else _tree_flatten(loaders)[0]:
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
