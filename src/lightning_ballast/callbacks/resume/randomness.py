"""Random numbers follow from a place in the run, so no generator's state needs saving, and any rank can take over."""

import random
from collections.abc import Iterator
from typing import Any

from lightning_ballast.core.generators import GENERATORS, seed_host


class SeedingIndices(list[Any]):
    """A batch's indices. The loader takes them one at a time, and each seeds the generators for its own sample.

    They travel to the worker that loads the batch, so neither the dataset nor the number of workers matters.
    """

    first_seed = 0

    def __iter__(self) -> Iterator[Any]:
        for seed, index in enumerate(super().__iter__(), self.first_seed):
            seed_host(seed)
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self[:],), vars(self)


def own_generators(owner: object, path: str, depth: int = 4) -> list[str]:
    """The attributes of a dataset and its transforms that hold a generator, which no seeding reaches."""
    if isinstance(owner, GENERATORS):
        return [path]
    if isinstance(owner, list | tuple):
        members = [(f"{path}[{index}]", member) for index, member in enumerate(owner[:20])]
    else:
        attributes = {} if isinstance(owner, type | type(random)) else getattr(owner, "__dict__", {})
        members = [(f"{path}.{name}", member) for name, member in attributes.items()]
    return [found for name, member in members if depth for found in own_generators(member, name, depth - 1)]
