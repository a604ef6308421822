"""Controls what an optimizer step may change."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.patching import all_intercepted
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.model import Setup, ShardedModel
from lightning_ballast.strategy.optimizer_state import States, Windows, laid_out
from lightning_ballast.strategy.optimizers import hiding, is_well_known, with_wrapped
from lightning_ballast.strategy.shard import is_plain, local_values

_CHECKED_STEPS = 3
"""In this many of an unknown optimizer's first steps, it is watched for moving the weights before its closure."""


class Stepped(NamedTuple):
    """What an optimizer steps, whether or not that has state yet: a parameter, its master or a flat partition."""

    tensor: Tensor
    replicated: bool
    """Whether its state is the same on all ranks."""
    is_in_model: bool = True
    """If not, as with a wrapper's own masters, its values count as the optimizer's state."""


class Updates:
    """Freezes parameters and withholds steps, on an engine that steps the user's optimizers themselves.

    Each step has a `begin` and a `finish`, and the host calls the optimizer inside `controlling`.
    """

    spares_by_itself = False
    """Whether it must be started in every run, because the engine would step what the user has switched off."""

    def __init__(self, model: ShardedModel, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self._model, self._list_optimizers = model, optimizers
        self.watchers: WeakKeyDictionary[Optimizer, Callable[[Optimizer], AbstractContextManager[None]]]
        """Each goes around the steps of an optimizer that is not well known."""
        self.watchers = WeakKeyDictionary()
        self.frozen: frozenset[str] = frozenset()
        self._frozen_parameters: list[Tensor] = []
        self._switched_off: frozenset[str] = frozenset()
        """On such an engine, the parameters that had `requires_grad=False` throughout the running step."""
        self._needing_no_watch: Optimizer | None = None
        """The last optimizer that was found to be well known throughout, so that the next step need not ask again."""
        self.constant: frozenset[str] = frozenset()
        """The names that are frozen for the whole run."""
        self.may_withhold = False
        self.cannot_withhold: Callable[[str], None] = _refuse
        """It is given the reason. If it returns, nothing may want to withhold a step any more."""
        self._started = self._withheld = self._has_run_a_backward = False
        self._unstepped: set[str] = set()
        self._missed_steps: Counter[str] = Counter()
        self._checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def start(self, *, resumed: bool) -> None:
        """Takes control of the steps. Call it once, before a run that may freeze, withhold or rewind."""
        self._started = True
        members = self.optimizers()
        has_state = any(each.state.get(stepped.tensor) for each in members for stepped in self.stepped_by(each))
        if not resumed and not has_state:
            self._unstepped = {name for name, shard in self._model.weights.items() if shard.trainable}

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that hold the state now, and those that they wrap."""
        return list(dict.fromkeys(member for optimizer in self._optimizers() for member in with_wrapped(optimizer)))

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
        self._frozen_parameters = [self._model.parameters[name] for name in names]
        self._drop_frozen_gradients()

    def after_backward(self) -> None:
        """Does what an engine leaves undone when backward has passed a frozen part by."""

    def controlling(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Inside the block, `step` leaves out what is frozen, and is not reached at all when it is withheld."""
        return all_intercepted(self._patches(optimizer))

    def _patches(self, optimizer: Optimizer) -> list[tuple[object, str, Callable[..., Any]]]:
        inners = self._stepping_for(optimizer) if self._started else ()
        return [(inner, "step", partial(self._around_step, inner)) for inner in inners]

    def begin(self, optimizer: Optimizer) -> None:
        self._withheld = self._has_run_a_backward = False
        if self.frozen:
            self._drop_frozen_gradients()  # The module may have switched them on again.

    def withhold(self, optimizer: Optimizer) -> None:
        """The step that has begun changes nothing. Hooks and a loss scaler still see its gradients."""
        self._withheld = True

    def finish(self, optimizer: Optimizer, *, applied: bool) -> None:
        if self._withheld:
            self._withheld = False
            self.discard_gradients(optimizer)
        if applied and (self.frozen or self._switched_off or self._unstepped):
            held, spared = self._model.optimized(optimizer), self.frozen | self._switched_off
            self._unstepped.difference_update((self._unstepped & held) - spared)
            self._missed_steps.update(held & spared)

    def state_of(self, name: str) -> list[Tensor]:
        """This rank's tensors of optimizer state for a parameter that several ranks hold."""
        stepped = self._stepped_in_place_of(name)
        states = (optimizer.state.get(stepped, {}) for optimizer in self.optimizers())
        return [local_values(value) for state in states for value in state.values() if is_plain(value)]

    def _stepped_in_place_of(self, name: str) -> Tensor:
        return self._model.parameters[name]

    def load_states(self, optimizer: Optimizer, states: States, others: Mapping[Any, Any]) -> None:
        """Replaces the optimizer's state. `others` are its entries that belong to no parameter.

        It goes through `load_state_dict`, because an optimizer may override that or have hooks on it.
        """
        held = self._model.optimized(optimizer)
        windows: Windows = {
            tensor: [(name, slice(None))] for name, tensor in self._model.parameters.items() if name in held
        }
        found = laid_out(self._model, optimizer, windows, states, is_flat=False, casts=is_well_known(optimizer))
        groups = optimizer.param_groups
        numbers = {tensor: number for number, tensor in enumerate(each for group in groups for each in group["params"])}
        optimizer.load_state_dict(
            {
                "state": {**others, **{numbers[tensor]: state for tensor, state in found.items()}},
                "param_groups": [{**group, "params": [numbers[each] for each in group["params"]]} for group in groups],
            }
        )

    def _around_step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs an optimizer's `step`. Lightning hands that a closure with the forward, the backward and the verdict."""
        closure, loss = kwargs.get("closure"), None
        if has_run := closure is not None and self.may_withhold:
            loss = closure()
        if self._withheld:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler warns if it comes first.
            return loss
        if optimizer is not self._needing_no_watch and all(map(is_well_known, with_wrapped(optimizer))):
            self._needing_no_watch = optimizer
        if optimizer is self._needing_no_watch and not self._must_spare_in_any_optimizer():
            return step(*args, **kwargs | {"closure": lambda: loss} if has_run else kwargs)
        if has_run:
            closure = self._replaying(optimizer, kwargs["closure"], loss)
        with ExitStack() as watching, ExitStack() as sparing:
            for member in with_wrapped(optimizer):
                if (watcher := self.watchers.get(member)) is not None:
                    watching.enter_context(watcher(member))

            def then_spare() -> Any:
                sparing.close()
                result = closure and closure()
                sparing.enter_context(self._sparing_frozen(optimizer))
                return result

            if closure is None:
                then_spare()
                return step(*args, **kwargs)
            return step(*args, **kwargs | {"closure": then_spare})

    def _replaying(self, optimizer: Optimizer, closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
        """Stands in for a closure that has run. That is right only if the optimizer calls it first, and once."""
        group, sample, calls = self._model.group, None, 0
        if not is_well_known(optimizer) and self._checked.setdefault(optimizer, 0) < _CHECKED_STEPS:
            self._checked[optimizer] += 1
            sample = Fingerprints.sampling(self._model.weights.values())

        def replay() -> Any:
            nonlocal calls
            calls += 1
            if calls > 1 or (sample is not None and group.any([bool(sample.changed())])[0]):
                self.cannot_withhold(
                    f"{type(optimizer).__name__} moves the weights before it takes the gradients, or takes them twice, "
                    "so a step cannot be withheld. Remove NonFiniteGuard and SpikeRollback, or make both passes "
                    "yourself and then step an ordinary optimizer."
                )
                return closure()
            return loss

        return replay

    def _must_spare_in_any_optimizer(self) -> bool:
        """Whether even torch's optimizers need help. They skip what has no gradient, unless the engine gives it one."""
        return False

    def _sparing_frozen(self, optimizer: Optimizer) -> AbstractContextManager[Any]:
        if not self.frozen or all(map(is_well_known, with_wrapped(optimizer))):
            return nullcontext()
        return hiding(optimizer, {self._model.parameters[name] for name in self.frozen})

    def _drop_frozen_gradients(self) -> None:
        for parameter in self._frozen_parameters:
            if parameter.grad is not None:
                parameter.grad = None

    def discard_gradients(self, optimizer: Optimizer) -> None:
        """Drops the gradients of a step that was withheld, so that no later one inherits them."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _optimizers(self) -> list[Optimizer]:
        """The optimizers that hold the state."""
        return list(self._list_optimizers())

    def _stepping_for(self, optimizer: Optimizer) -> list[Optimizer]:
        """Those of them that do the work when the host steps `optimizer`."""
        return [optimizer]

    def stepped_by(self, optimizer: Optimizer) -> list[Stepped]:
        layouts = {id(shard.parameter): shard.layout for shard in self._model.weights.values()}
        # A wrapper such as ZeroRedundancyOptimizer, or the reference Muon, gives each rank other state.
        is_alike = is_well_known(optimizer) and optimizer in self._optimizers()
        return [
            Stepped(
                tensor, is_alike and id(tensor) in layouts and layouts[id(tensor)].replicated, id(tensor) in layouts
            )
            for group in optimizer.param_groups
            for tensor in group["params"]
        ]


class PaddedUpdates(Updates):
    """Gives each trainable parameter placeholder state until it steps, since FSDP cannot resume one that has none."""

    def __init__(self, model: ShardedModel, setup: Setup) -> None:
        super().__init__(model, setup.optimizers)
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
                        optimizer.state[parameter] = _stand_in(with_wrapped(optimizer)[-1], group, parameter)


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


def _refuse(reason: str) -> None:
    raise UnsupportedError(reason)
