"""This rank's weights and gradients, as every adapter hands them out."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast.strategy.layout import Layout
from lightning_ballast.strategy.versions import importing

with importing("this release of torch"):
    from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

CacheKey = Callable[[], object]
"""Its result changes when a `Cache` is out of date. `object` is a key whose result changes at each call."""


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
        """Those with a true flag."""
        if all(flags := list(flags)):
            return self
        names, tensors = list(compress(self.names, flags)), list(compress(self.tensors, flags))
        return Gradients(self.scale, names, tensors, list(compress(self.replicas, flags)))
