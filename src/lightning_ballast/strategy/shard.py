"""This rank's weights and gradients, as every adapter hands them out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_ballast.strategy.layout import Layout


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

    def without(self, names: Collection[str]) -> "Gradients":
        if not names:
            return self
        rest = Gradients(self.scale)
        for name, tensor, replicas in zip(self.names, self.tensors, self.replicas, strict=True):
            if name not in names:
                rest.add(name, tensor, replicas)
        return rest
