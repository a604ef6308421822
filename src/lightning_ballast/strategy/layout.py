"""Which elements of a logical tensor this rank holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_ballast.strategy.group import Group


@dataclass(frozen=True)
class Layout:
    """A box, or a range of the flattened tensor. All fields but `ranges` and `counted` are the same on all ranks."""

    shape: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...] = ()
    """(start, stop) for each leading dimension. The dimensions after those are whole."""
    flat: bool = False
    """Whether `ranges` indexes the flattened tensor."""
    replicas: int = 1
    """How many ranks hold each element."""
    counted: bool = True
    """Whether this rank is the one replica that speaks for its elements."""
    source: int | None = None
    """The rank that holds the whole tensor, when the others hold none of it."""

    @classmethod
    def whole(cls, shape: Sequence[int], group: Group) -> "Layout":
        return cls(tuple(shape), replicas=group.size, counted=group.rank == 0)

    @classmethod
    def on_rank(cls, shape: Sequence[int], source: int, group: Group) -> "Layout":
        if group.size == 1:
            return cls.whole(shape, group)
        if group.rank == source:
            return cls(tuple(shape), source=source)
        return cls(tuple(shape), ((0, 0),), flat=True, source=source)

    @classmethod
    def private(cls, shape: Sequence[int]) -> "Layout":
        """For values that mean something to this rank alone."""
        return cls(tuple(shape), tuple((0, size) for size in shape) or ((0, 1),), flat=not shape)

    @classmethod
    def flat_range(
        cls, shape: Sequence[int], start: int, stop: int, *, replicas: int = 1, counted: bool = True
    ) -> "Layout":
        """The part of `start:stop` that lies inside the tensor: an engine's partition may overhang either end."""
        numel = math.prod(shape)
        start = min(max(start, 0), numel)
        return cls(tuple(shape), ((start, min(max(stop, start), numel)),), True, replicas, counted)

    @property
    def replicated(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not self.ranges and self.source is None

    @property
    def numel(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        cut = tuple(stop - start for start, stop in self.ranges)
        return cut if self.flat else cut + self.shape[len(cut) :]

    def cut(self, full: Tensor) -> Tensor:
        """This rank's part of `full`. It is a writable view, but for a flat range of a non-contiguous tensor."""
        if not self.ranges:
            return full
        index = tuple(slice(start, stop) for start, stop in self.ranges)
        return full.reshape(-1)[index] if self.flat else full[index]
