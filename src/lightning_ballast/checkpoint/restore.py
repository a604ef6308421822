"""The one loader of weights and optimizers. It takes any checkpoint to any engine, one tensor at a time."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast import names
from lightning_ballast.checkpoint.readers.saved import SavedCheckpoint, SavedOptimizer
from lightning_ballast.checkpoint.state import NOTES_KEY, fitting_keys
from lightning_ballast.errors import CheckpointError
from lightning_ballast.signals import uninterrupted
from lightning_ballast.state import sparse_buffers, with_extra_state
from lightning_ballast.strategy import Adapter, ShardedModel
from lightning_ballast.strategy.optimizer_state import STEP, LazyTensor, check_loadable, read_all, step_of
from lightning_ballast.strategy.optimizers import is_well_known
from lightning_ballast.strategy.shard import is_plain

_NOT_LOADED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
"""These say how this run's optimizer does its work, and not what it computes."""
_LOSS_SCALERS = ("MixedPrecision", "FSDPPrecision")
_BUILD_IT_ALIKE = "Build the optimizer as the run that saved it did."


@dataclass(frozen=True)
class Target:
    """One of this run's optimizers, with its groups as the user made them, before an engine flattened them."""

    optimizer: Optimizer
    groups: list[dict[str, Any]]
    names: list[list[str]]
    kind: str
    """The name of its class. It is empty if the engine has put an optimizer of its own in the user's place."""

    @classmethod
    def of(
        cls, model: ShardedModel, optimizer: Optimizer, groups: Sequence[tuple[dict[str, Any], list[Tensor]]] = ()
    ) -> "Target":
        """`groups` are the user's, each with its parameters, if the optimizer no longer shows them."""
        kind = "" if groups else type(optimizer).__name__
        groups = groups or [(group, group["params"]) for group in optimizer.param_groups]
        name_of = {id(parameter): name for name, parameter in model.parameters.items()}
        if any(id(parameter) not in name_of for _, held in groups for parameter in held):
            raise CheckpointError(
                f"{type(optimizer).__name__} holds a parameter that is not in the model, so its state has no name in "
                "a checkpoint. Register it on the model."
            )
        held_names = [[name_of[id(parameter)] for parameter in held] for _, held in groups]
        return cls(optimizer, [group for group, _ in groups], held_names, kind)


class Restore:
    """A load that has been checked against the run. Making it changes nothing, and needs no other rank."""

    def __init__(self, saved: SavedCheckpoint, adapter: Adapter, targets: Sequence[Target]) -> None:
        self._saved, self._adapter, self._targets = saved, adapter, targets
        way_out = "Use the model that it was saved for"
        self._keys = fitting_keys(saved.keys, saved.shape_of, adapter, str(saved.path), way_out)
        self._extra_states = {
            module: copy.deepcopy(saved.without_pickled_code(saved.read(self._keys[name])))
            for name, module in with_extra_state(adapter.module).items()
            if name in self._keys
        }
        spelled = {names.clean(key): key for key in saved.keys}
        self._sparse = [
            (buffer, saved.read(spelled[name]))
            for name, buffer in sparse_buffers(adapter.module).items()
            if name in spelled
        ]
        optimizers = saved.optimizers() if targets else []
        if len(optimizers) != len(targets):
            raise CheckpointError(
                f"{saved.path} has the state of {len(optimizers)} optimizers, and this run has {len(targets)}. To "
                "start a new run from its weights, load them into the model, and do not resume from it."
            )
        self._history = _step_history(saved)
        self._masters: dict[str, Callable[[], Tensor]] = {}
        self._states: list[tuple[dict[str, dict[str, Any]], dict[Any, Any]]] = []
        self._settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for optimizer, target in zip(optimizers, targets, strict=True):
            self._plan(optimizer, target)
        scalers = (saved.contents.get(key) for key in _LOSS_SCALERS)
        self._loss_scaler = (next(filter(None, scalers), None) or saved.loss_scale()) if targets else None

    def load(self) -> dict[str, Any]:
        """Call it on all ranks. It returns the step history that goes with the optimizers' new state."""
        adapter = self._adapter
        with uninterrupted():
            self._load_model()
            for group, settings in self._settings:
                group.update(settings)
            with adapter.group.failing_together():
                for target, (states, others) in zip(self._targets, self._states, strict=True):
                    adapter.updates.load_states(target.optimizer, states, others)
            if self._loss_scaler:
                adapter.set_loss_scale(self._loss_scaler)
        return self._history

    def _load_model(self) -> None:
        adapter = self._adapter
        with adapter.edit_weights(), adapter.group.failing_together():
            for name, shard in adapter.tensors.items():
                if name in self._keys and is_plain(live := shard.read()) and live.numel():
                    master = self._masters.get(name)
                    source = LazyTensor(shard.layout.shape, master) if master else self._saved.lazy(self._keys[name])
                    live.data.copy_(source.part(shard.layout, adapter.group.rank))
        for buffer, values in self._sparse:
            buffer.copy_(values)
        for module, state in self._extra_states.items():
            module.set_extra_state(state)

    def _plan(self, saved: SavedOptimizer, target: Target) -> None:
        _check_kind(saved, target)
        name_of = _parameter_names(saved, target.names, self._adapter, self._saved.written_by)
        held, unstepped = {name for group in target.names for name in group}, set(self._history["unstepped"])
        states = {name_of[key]: dict(fields) for key, fields in saved.state.items() if key in name_of and fields}
        states = {name: fields for name, fields in states.items() if name in held and name not in unstepped}
        check_loadable(self._adapter, states)
        self._count_steps(states, held, saved.shares_step_counts)
        self._states.append((states, read_all({key: each for key, each in saved.state.items() if key not in name_of})))
        self._masters |= {name_of[key]: read for key, read in saved.masters.items()}
        group_of = {name_of[key]: group for group in saved.groups for key in group["params"]}
        for group, members in zip(target.groups, target.names, strict=True):
            if (earlier := next((group_of[name] for name in members if name in group_of), None)) is not None:
                self._settings.append((group, read_all({k: v for k, v in earlier.items() if k not in _NOT_LOADED})))
        self._saved.without_pickled_code([saved.state, saved.groups])

    def _count_steps(self, states: dict[str, dict[str, Any]], held: set[str], were_shared: bool) -> None:
        """Gives each parameter its own count, and notes how far that lags behind the one that ZeRO would share."""
        missed = self._history["missed_steps"]
        for name, fields in states.items():
            if were_shared and STEP in fields and missed.get(name):
                fields[STEP] = read_all(fields[STEP]) - missed[name]
        counts = {name: step_of(fields) for name, fields in states.items() if STEP in fields}
        idle = {name for name in held - states.keys() if states and self._adapter.weights[name].trainable}
        self._history["unstepped"] = sorted(idle.union(self._history["unstepped"]))
        if counts:
            for name in held:
                missed.pop(name, None)
            highest = max(counts.values())
            counts |= dict.fromkeys(held.intersection(self._history["unstepped"]), 0)
            missed.update({name: highest - count for name, count in counts.items() if count < highest})


def _step_history(saved: SavedCheckpoint) -> dict[str, Any]:
    states = (state for state in saved.contents.get("callbacks", {}).values() if isinstance(state, Mapping))
    found = [*(state.get("optimizer_notes") for state in states), saved.contents.get(NOTES_KEY, {}).get("step_history")]
    history: Any = next(filter(None, found), {})
    return {"unstepped": list(history.get("unstepped", ())), "missed_steps": dict(history.get("missed_steps", {}))}


def _check_kind(saved: SavedOptimizer, target: Target) -> None:
    """Refuses another kind of optimizer.

    A `Loop` records the class and all that it held. Of any other optimizer, the names of its settings must tell.
    """
    if saved.kind and target.kind:
        held = [set(group["params"]) for group in saved.groups]
        if saved.kind != target.kind or held != [set(group) for group in target.names]:
            raise CheckpointError(
                f"The checkpoint was saved with {saved.kind}, and this run's {target.kind} is of another kind, or "
                f"holds or groups the parameters otherwise. {_BUILD_IT_ALIKE}"
            )
    inner = getattr(target.optimizer, "optimizer", target.optimizer)
    defaults = inner.defaults if is_well_known(inner) else {}
    numbers = [key for key, value in defaults.items() if type(value) in (int, float, tuple)]
    if lacking := [key for key in numbers if any(key not in group for group in saved.groups)]:
        raise CheckpointError(
            f"The checkpoint's optimizer is of another kind than this run's {type(inner).__name__}, since it has no "
            f"{names.listed(lacking)}. {_BUILD_IT_ALIKE}"
        )


def _parameter_names(
    saved: SavedOptimizer, groups: list[list[str]], model: ShardedModel, writer: str
) -> dict[Any, str]:
    """Which parameter each key of a saved optimizer stands for. `groups` has the names in this run's optimizer.

    torch numbers the parameters through the optimizer's groups, and DeepSpeed may leave the frozen ones out of that.
    In one file, Lightning's FSDP and ModelParallel strategies number them through the model. A folder has names. With
    no `writer`, the first numbering that fits is taken.
    """
    keys = [key for group in saved.groups for key in group["params"]]
    candidates = []
    if all(isinstance(key, str) for key in keys):
        name_map = model.name_map
        candidates.append({key: name_map.name_of(key) for key in keys})
    else:
        held = [name for group in groups for name in group]
        if writer not in ("FSDP", "ModelParallel") and keys == list(range(len(keys))):
            trained = [name for name in held if model.weights[name].trainable]
            candidates += [dict(enumerate(order)) for order in (held, trained) if len(order) == len(keys)]
        if writer in ("FSDP", "ModelParallel", ""):
            in_model = dict(enumerate(model.weights))
            candidates.append({key: in_model.get(key, "") for key in keys})
    for name_of in candidates:
        if _fits(saved, name_of, groups, model):
            return name_of
    raise CheckpointError(
        f"The checkpoint's optimizer has groups of {[len(group['params']) for group in saved.groups]} parameters, "
        f"which do not match this one's {[len(group) for group in groups]}. {_BUILD_IT_ALIKE}"
    )


def _fits(saved: SavedOptimizer, name_of: dict[Any, str], groups: list[list[str]], model: ShardedModel) -> bool:
    """Whether a numbering fits. Each saved group must lie alone in one of this run's, which has one set of settings."""
    free = [set(group) for group in groups]
    for members in ({name_of[key] for key in group["params"]} for group in saved.groups if group["params"]):
        if (holder := next((each for each in free if each >= members), None)) is None:
            return False
        free.remove(holder)
    for key, name in name_of.items():
        shapes = {each.shape for each in saved.state.get(key, {}).values() if isinstance(each, LazyTensor)} - {(), (1,)}
        own = model.weights[name].layout.shape
        # State of one shape alone belongs to a parameter of that shape.
        if not saved.kind and len(shapes) == 1 and len(shape := shapes.pop()) == len(own) and shape != own:
            return False
    return True
