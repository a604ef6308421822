"""Controls what an optimizer step may change."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.strategy.model import ShardedModel
from lightning_ballast.strategy.optimizer_state import OptimizerState, StateEntry
from lightning_ballast.strategy.setup import Setup


class Updates:
    """For engines on which a parameter with no gradient is left alone. Each step has a `begin` and a `finish`."""

    def __init__(
        self, model: ShardedModel, optimizers: Callable[[], Sequence[Optimizer]], unscale: Callable[[Optimizer], None]
    ) -> None:
        self._model, self._list_optimizers, self._unscale = model, optimizers, unscale
        self.state = OptimizerState(self._state_entries, model.group)
        self.frozen: frozenset[str] = frozenset()
        self.constant: frozenset[str] = frozenset()
        """The names that are frozen for the whole run."""
        self._unstepped: set[str] = set()
        self._missed_steps: Counter[str] = Counter()

    def start(self, *, resumed: bool) -> None:
        """Call once, before a run that may freeze, withhold or rewind."""
        if not resumed and not any(entry.states.get(entry.owner) for entry in self._state_entries()):
            self._unstepped = {name for name, shard in self._model.weights.items() if shard.trainable}

    def step_history(self) -> dict[str, Any]:
        """Which parameters have never stepped, and how many steps each has spent frozen.

        The optimizer's own state does not tell this, so it must be saved with that. It is the same on all ranks.
        """
        return {"unstepped": sorted(self._unstepped), "missed_steps": dict(self._missed_steps)}

    def load_step_history(self, history: Mapping[str, Any]) -> None:
        self._unstepped, self._missed_steps = set(history["unstepped"]), Counter(history["missed_steps"])

    def freeze(self, names: frozenset[str]) -> None:
        """From now on, steps leave these parameters, their moments and their step counts as they are."""
        self.frozen = names
        self._drop_gradients(names)

    def after_backward(self) -> None:
        """For an engine that leaves something undone when backward has passed a frozen part by."""

    def begin(self, optimizer: Optimizer) -> None:
        self._drop_gradients(self.frozen)  # the module may have switched them on again

    def withhold(self, optimizer: Optimizer) -> None:
        """The step that has begun changes nothing. A loss scaler still sees an overflow."""
        self._unscale(optimizer)  # a scaler fails on an optimizer in which it finds no gradient
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def finish(self, optimizer: Optimizer, *, applied: bool) -> None:
        if applied and (self.frozen or self._unstepped):
            held = self._model.optimized(optimizer)
            self._unstepped.difference_update((self._unstepped & held) - self.frozen)
            self._missed_steps.update(held & self.frozen)

    def close(self) -> None:
        """Removes what was added to the engine."""

    def _drop_gradients(self, names: frozenset[str]) -> None:
        for name in names - self.constant:
            self._model.parameters[name].grad = None

    def _optimizers(self) -> list[Optimizer]:
        """The optimizers that hold the state."""
        return list(self._list_optimizers())

    def _state_entries(self) -> Iterator[StateEntry]:
        layouts = {id(shard.parameter): shard.layout for shard in self._model.weights.values()}
        for optimizer in self._optimizers():
            # ZeroRedundancyOptimizer shares the parameters out, and steps this rank's with an optimizer of its own.
            holder = getattr(optimizer, "optim", optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    layout = layouts.get(id(parameter))
                    yield StateEntry(holder, parameter, holder is optimizer and bool(layout and layout.replicated))


class PaddedUpdates(Updates):
    """FSDP cannot resume a trainable parameter that has no optimizer state, so each has a stand-in until it steps."""

    def __init__(self, model: ShardedModel, setup: Setup, unscale: Callable[[Optimizer], None]) -> None:
        super().__init__(model, setup.optimizers, unscale)
        self._needs_stand_ins = setup.saves_every_optimizer_state

    @override
    def load_step_history(self, history: Mapping[str, Any]) -> None:
        super().load_step_history(history)
        self._pad()

    @override
    def freeze(self, names: frozenset[str]) -> None:
        super().freeze(names)
        self._pad()

    @override
    def begin(self, optimizer: Optimizer) -> None:
        super().begin(optimizer)
        for name in self._unstepped - self.frozen:
            optimizer.state.pop(self._model.parameters[name], None)

    @override
    def finish(self, optimizer: Optimizer, *, applied: bool) -> None:
        super().finish(optimizer, applied=applied)
        if not applied:
            self._pad()

    def _pad(self) -> None:
        waiting = {id(shard.parameter) for name, shard in self._model.weights.items() if name in self._unstepped}
        for optimizer in self._optimizers() if waiting and self._needs_stand_ins else ():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) in waiting and parameter.numel() and not optimizer.state.get(parameter):
                        optimizer.state[parameter] = _stand_in(optimizer, group, parameter)


@torch.no_grad()
def _stand_in(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """The state that the optimizer makes for such a parameter, from a step of its double on zeros."""
    blank = torch.zeros_like(parameter, requires_grad=True)
    blank.grad = torch.zeros_like(parameter)
    double = object.__new__(type(optimizer))
    vars(double).update(
        {key: value for key, value in vars(optimizer).items() if key != "step"},  # a scheduler's wrapper
        param_groups=[{**group, "params": [blank]}],
        state=defaultdict(dict),
        _optimizer_step_pre_hooks={},
        _optimizer_step_post_hooks={},
    )
    double.step()
    state = double.state[blank]
    return state | {"step": state["step"] * 0} if "step" in state else state
