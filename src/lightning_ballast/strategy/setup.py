"""What a training loop tells the strategy layer. No adapter sees the loop itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_ballast.strategy.group import Group


@dataclass(frozen=True)
class Setup:
    """A model as it is set up to run. The defaults describe a plain loop."""

    module: nn.Module
    """The user's model. Names are relative to it."""
    wrapped: nn.Module
    """What the engine has made of it, which may be the same object."""
    group: Group
    scaler: GradScaler | None = None
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    running_step: Callable[[], str | None] = lambda: None
    """Names the step that is between its forward and its end at this moment, if there is one."""
    wrap_in_ddp_again: Callable[[], nn.Module] | None = None
    """Makes a new DDP wrapper. Without it, the present one is rebuilt in place."""
    ddp_comm_state: Any = None
    """The state of a communication hook that is configured, but perhaps not registered."""
    saves_folders: bool = False
    """Whether the engine's own checkpoint is a folder of shards."""
    saves_every_optimizer_state: bool = False
    """Whether FSDP's own checkpoints are used, which need optimizer state for each trainable parameter."""
    steps_inside_forward: bool = False
    """Whether the optimizers step while `module` is being called, as in Lightning's manual optimization."""
