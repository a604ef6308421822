"""What the rest of Ballast may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.strategy.group import Group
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


class Adapter(ABC):
    """One engine, as it is set up for one call of `fit`, `validate`, `test` or `predict`."""

    module: nn.Module
    group: Group

    @property
    @abstractmethod
    def weights(self) -> dict[str, Shard]:
        """The master values of each parameter, in one order on all ranks. Tied ones appear once. No communication."""

    @property
    @abstractmethod
    def buffers(self) -> dict[str, Shard]:
        """The buffers that a checkpoint would store."""

    @abstractmethod
    def edit_weights(self, *, communicate: bool = True) -> AbstractContextManager[None]:
        """Makes the next forward see what the block writes to `weights`. It may be a collective.

        With `communicate=False` it is local, and the block must itself put back the `gathered_copies`.
        """

    @abstractmethod
    def check_editable(self) -> None:
        """Refuses while a `*_step` method runs on an engine that has gathered weights for it."""

    @abstractmethod
    def gathered_copies(self) -> list[Tensor]:
        """Working copies of the weights that one rank cannot rebuild from its own masters."""

    @abstractmethod
    def optimized(self, optimizer: Optimizer) -> frozenset[str]:
        """The names of the parameters that `optimizer` holds."""

    @abstractmethod
    def at_boundary(self) -> bool:
        """In `on_before_optimizer_step`: whether a real step follows."""

    @abstractmethod
    def watch_step(self, optimizer: Optimizer) -> Callable[[], bool]:
        """Call at a boundary. After the step, the result tells whether the update was applied."""

    @abstractmethod
    def gradients(self, optimizer: Optimizer) -> Gradients:
        """Call at a boundary, on all ranks."""

    @abstractmethod
    def own_clipping(self) -> str | None:
        """The engine's own gradient clipping as the user set it, if it is on."""

    @abstractmethod
    def check_training(self) -> None:
        """Refuses, or warns of, settings that matter only when training."""
