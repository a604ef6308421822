"""Makes the batches of a `ShardedStream`. Each has samples from several workers, so the rank's own process does it."""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_ballast.core.generators import derive, seed_host, set_seed_of
from lightning_ballast.core.held_generators import HeldGenerators


class Collation(Dataset[Any]):
    """Runs a loader's `collate_fn` with the generators seeded for each batch, also those that it holds."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._held: HeldGenerators | None = None

    def batches(self, requests: Iterator[tuple[list[Any], int]]) -> Iterator[Any]:
        """A batch for each request, which is some samples and a seed. It reads no request ahead."""
        options: dict[str, Any] = {"sampler": requests, "collate_fn": as_it_is, "pin_memory": self._loader.pin_memory}
        return iter(DataLoader(self, None, generator=torch.Generator(torch.get_default_device()), **options))

    def __getitem__(self, request: tuple[list[Any], int]) -> Any:
        samples, seed = request
        collate: Callable[[Any], Any] = self._loader.collate_fn
        given = samples if self._loader.batch_size else samples[0]
        if self._held is None:
            if not inspect.isfunction(collate):  # Hugging Face's collators make their generator on first use.
                collate(copy.deepcopy(given))
            self._held = HeldGenerators({"collate_fn": collate})
        seed_host(seed)
        for name, generator in self._held.by_name().items():
            set_seed_of(generator, derive(seed, name))
        return collate(given)


def as_it_is(batch: Any) -> Any:
    return batch
