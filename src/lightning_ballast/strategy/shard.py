"""This rank's weights and gradients as every adapter hands them out, and which kinds of tensor can be copied."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.versions import importing

with importing("this release of torch"):
    from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

CacheKey = Callable[[], object]
"""Its result changes when a `Cache` is out of date. `object` is a key whose result changes at each call."""


@dataclass(frozen=True)
class Layout:
    """Which elements of a tensor this rank holds: a box, or a range of the flattened tensor.

    All fields but `ranges` and `counted` are the same on all ranks.
    """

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
        """The layout of values that mean something to this rank alone."""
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


@dataclass(frozen=True)
class Shard:
    """This rank's part of one parameter or buffer."""

    name: str
    layout: Layout
    read: Callable[[], Tensor]
    """Returns the local values, perhaps empty, as a plain tensor that shares the engine's memory. A function,
    because engines, optimizers and `Module.to` replace storage. Write to its `.data`, inside `edit_weights`."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied tensor."""
    parameter: nn.Parameter | None = None
    """None for a buffer."""
    cache_key: CacheKey = object
    """Its result changes whenever `read` may give other memory. Many shards share one, so that it is cheap to ask."""

    @property
    def trainable(self) -> bool:
        return self.parameter is not None and self.parameter.requires_grad


@dataclass
class Gradients:
    """This rank's reduced gradients for one optimizer. Changing them in place changes the step."""

    scale: Tensor | float | None = None
    """The loss scale that is still on them: 1 once a scaler has taken it off, and None with no loss scaling."""
    names: list[str] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    replicas: list[int] = field(default_factory=list)

    def add(self, name: str, tensor: Tensor, replicas: int) -> None:
        if tensor.numel():
            self.names.append(name)
            self.tensors.append(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
            self.replicas.append(replicas)

    @cached_property
    def by_kind(self) -> dict[tuple[torch.device, torch.dtype], list[Any]]:
        """The tensors of each device and dtype, which one foreach call can take."""
        tensors: list[Any] = self.tensors
        kinds = _group_tensors_by_device_and_dtype([tensors]) if tensors else {}
        return {kind: lists[0] for kind, (lists, _) in kinds.items()}

    def without(self, names: Collection[str]) -> "Gradients":
        return self.where([name not in names for name in self.names])

    def where(self, flags: Iterable[object]) -> "Gradients":
        """The gradients whose flags are true."""
        if all(flags := list(flags)):
            return self
        names, tensors = list(compress(self.names, flags)), list(compress(self.tensors, flags))
        return Gradients(self.scale, names, tensors, list(compress(self.replicas, flags)))


@dataclass(frozen=True)
class TensorSpec:
    """The kind of a tensor whose values are kept elsewhere."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def fits(self, value: Any) -> bool:
        return is_plain(value) and (value.shape, value.dtype) == (self.shape, self.dtype)


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor in which each element has its own memory, so that `copy_` can fill it."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return value.is_contiguous() or all(
        step or size < 2 for step, size in zip(value.stride(), value.shape, strict=True)
    )


def is_bulky(value: Any) -> bool:
    """Whether it is a plain tensor and no scalar, as an optimizer's moments are and its step counts are not."""
    return is_plain(value) and value.ndim > 0


def local_values(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor
