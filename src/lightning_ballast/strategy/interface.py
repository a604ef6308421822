"""What the rest of Ballast may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.shard import Gradients, Shard
from lightning_ballast.strategy.updates import Updates
from lightning_ballast.strategy.usage import Usage


@dataclass(frozen=True)
class Wait:
    """A stretch of the forward in which the engine waits for other ranks. It starts before all hooks of `first`."""

    first: nn.Module
    last: nn.Module
    """It ends when this module's pre-hooks have run, or after its whole call if `includes_call`."""
    includes_call: bool = False


class Adapter(ABC):
    """One engine, as it is set up for one call of `fit`, `validate`, `test` or `predict`."""

    module: nn.Module
    group: Group
    fences: list[Callable[[], None]]
    """`edit_weights` calls these first. Each makes it wait for a copy of the weights that is still under way."""

    @property
    def trainer(self) -> Trainer:
        """Only for a module that one runs."""
        return cast(LightningModule, self.module).trainer

    @property
    @abstractmethod
    def weights(self) -> dict[str, Shard]:
        """The master values of each parameter, in one order on all ranks. Tied ones appear once. No communication."""

    @property
    @abstractmethod
    def buffers(self) -> dict[str, Shard]:
        """The buffers that a checkpoint would store."""

    @cached_property
    def tensors(self) -> dict[str, Shard]:
        """`weights` and `buffers`."""
        return self.weights | self.buffers

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The model's own objects, for their flags and gradients. Their values may not be the masters."""
        return {name: shard.parameter for name, shard in self.weights.items() if shard.parameter is not None}

    @property
    def aliases(self) -> dict[str, tuple[str, ...]]:
        """For each of `tensors`, its other names."""
        return {name: shard.aliases for name, shard in self.tensors.items()}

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
    def watch_step(self, optimizer: Optimizer) -> Callable[[bool], bool]:
        """Call at a boundary. After the step, the result tells whether the update was applied.

        Its argument says that the gradients are known to be finite, which may save the host a wait.
        """

    @abstractmethod
    def gradients(self, optimizer: Optimizer) -> Gradients:
        """Call at a boundary, on all ranks."""

    @abstractmethod
    def own_clipping(self) -> str | None:
        """The engine's own gradient clipping as the user set it, if it is on."""

    @abstractmethod
    def check_training(self) -> None:
        """Refuses, or warns of, settings that matter only when training."""

    @abstractmethod
    def loss_scale(self) -> float | None:
        """None with no loss scaling. It may make the host wait."""

    @abstractmethod
    def unscaled_loss(self, loss: Tensor) -> Tensor:
        """What `on_before_backward` was given, less any loss scale."""

    @abstractmethod
    def unscale(self, optimizer: Optimizer) -> None:
        """At a boundary: lets torch's loss scaler, if there is one, look at the gradients now."""

    @abstractmethod
    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        """Sets `requires_grad` by name, between steps, and keeps the engine's reduction right. May be a collective."""

    @abstractmethod
    def check_thawing(self) -> None:
        """Refuses settings under which what trains cannot change in mid-run."""

    @property
    @abstractmethod
    def updates(self) -> Updates:
        """Only in `fit`."""

    @abstractmethod
    def watch_usage(self) -> Usage:
        """Adds hooks, until the result is closed."""

    @abstractmethod
    def waits(self) -> list[Wait]:
        """Where a forward communicates."""

    @abstractmethod
    def side_exit(self, inner: nn.Module) -> Callable[[Any], None]:
        """Call the result on an output of `inner` that may reach the loss past the modules around it."""
