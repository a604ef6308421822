"""Loads any engine's checkpoint into any other engine, one whole tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast import names
from lightning_ballast.checkpoint.numbering import parameter_names
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint, SavedOptimizer
from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError
from lightning_ballast.signals import uninterrupted
from lightning_ballast.strategy import Adapter, Shard
from lightning_ballast.strategy.blanks import is_plain
from lightning_ballast.strategy.loading import STEP, check_loadable, read_all, step_of
from lightning_ballast.strategy.module_state import with_extra_state

_NOT_MOVED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
"""These say how this run's optimizer does its work, and not what it computes."""


@dataclass(frozen=True)
class Target:
    """One of this run's optimizers, with its groups as the user made them, before an engine flattened them."""

    optimizer: Optimizer
    groups: list[dict[str, Any]]
    names: list[list[str]]


class Move:
    """Making it checks the checkpoint against the run, and changes nothing."""

    def __init__(
        self, saved: SavedCheckpoint, adapter: Adapter, targets: Sequence[Target], *, writer: str, strict: bool
    ) -> None:
        self._saved, self._adapter, self._targets = saved, adapter, targets
        self._keys = {names.clean(key): key for key in saved.keys}
        self._check_keys(strict)
        self._sources = self._find_sources()
        optimizers = saved.optimizers() if targets else []
        if len(optimizers) != len(targets):
            raise CheckpointError(
                f"{saved.path} has the state of {len(optimizers)} optimizers, and this run has {len(targets)}. To "
                "start a new run from its weights, load them into the module, and pass no `ckpt_path`."
            )
        self._history = _step_history(saved)
        self._masters: dict[str, Callable[[], Tensor]] = {}
        self._states: list[dict[str, dict[str, Any]]] = []
        self._settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._other_entries: list[dict[Any, Any]] = []
        for optimizer, target in zip(optimizers, targets, strict=True):
            self._plan(optimizer, target, parameter_names(optimizer, target.names, adapter, writer))

    def load(self) -> dict[str, Any]:
        """Call it on all ranks. It returns the step history that goes with the optimizers' new state."""
        with uninterrupted():
            self._load_model()
            with self._adapter.group.failing_together():
                for target, states, others in zip(self._targets, self._states, self._other_entries, strict=True):
                    self._adapter.updates.load_states(target.optimizer, states)
                    if others:
                        target.optimizer.state.update(others)
            for group, settings in self._settings:
                group.update(settings)
        return self._history

    def _check_keys(self, strict: bool) -> None:
        adapter = self._adapter
        spellings = [(name, *shard.aliases) for name, shard in adapter.tensors.items()]
        spellings += [(key,) for key in with_extra_state(adapter.module)]
        missing = [each[0] for each in spellings if self._keys.keys().isdisjoint(each)]
        known = {spelling for each in spellings for spelling in each}
        known |= {names.clean(name) for name, _ in adapter.module.named_buffers()}
        metrics = {path for path, module in names.named_modules(adapter.module) if is_a(module, "Metric")}
        unexpected = [key for key in self._keys if key not in known and key.rpartition(".")[0] not in metrics]
        if strict and (missing or unexpected):
            faults = [f"it lacks {names.listed(missing)}"] * bool(missing)
            faults += [f"the model lacks {names.listed(unexpected)}"] * bool(unexpected)
            raise CheckpointError(
                f"{self._saved.path} does not fit the model: {', and '.join(faults)}. Use the model that it was saved "
                "for, or set `strict_loading = False` on the module."
            )

    def _plan(self, saved: SavedOptimizer, target: Target, name_of: Mapping[Any, str]) -> None:
        held, unstepped = {name for group in target.names for name in group}, set(self._history["unstepped"])
        states = {name_of[key]: dict(fields) for key, fields in saved.state.items() if key in name_of and fields}
        states = {name: fields for name, fields in states.items() if name in held and name not in unstepped}
        check_loadable(self._adapter, states)
        self._count_steps(states, held, saved.shares_step_counts)
        self._states.append(states)
        self._other_entries.append(read_all({key: value for key, value in saved.state.items() if key not in name_of}))
        self._masters |= {name_of[key]: read for key, read in saved.masters.items()}
        group_of = {name_of[key]: group for group in saved.groups for key in group["params"]}
        for group, members in zip(target.groups, target.names, strict=True):
            if (earlier := next((group_of[name] for name in members if name in group_of), None)) is not None:
                self._settings.append((group, read_all({k: v for k, v in earlier.items() if k not in _NOT_MOVED})))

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
            highest, behind = (
                max(counts.values()),
                counts | dict.fromkeys(held.intersection(self._history["unstepped"]), 0),
            )
            missed.update({name: highest - count for name, count in behind.items() if count < highest})

    def _find_sources(self) -> list[tuple[Shard, str]]:
        """Each of the model's tensors that the checkpoint has, with its key there."""
        sources = []
        for name, shard in self._adapter.tensors.items():
            key = next((self._keys[each] for each in (name, *shard.aliases) if each in self._keys), None)
            if key is None or not is_plain(shard.read()):
                continue
            if (shape := self._saved.shape_of(key)) != shard.layout.shape:
                raise CheckpointError(
                    f"{name} has the shape {shape} in {self._saved.path}, and {shard.layout.shape} in the model. Use "
                    "the model that it was saved for."
                )
            sources.append((shard, key))
        return sources

    def _load_model(self) -> None:
        adapter, saved = self._adapter, self._saved
        with adapter.edit_weights(), adapter.group.failing_together():
            for shard, key in self._sources:
                if shard.read().numel():
                    whole = self._masters[shard.name]() if shard.name in self._masters else saved.read(key)
                    shard.read().data.copy_(shard.layout.cut(whole))
        for name, module in with_extra_state(adapter.module).items():
            if name in self._keys:
                module.set_extra_state(saved.read(self._keys[name]))


def _step_history(saved: SavedCheckpoint) -> dict[str, Any]:
    states = (state for state in saved.contents.get("callbacks", {}).values() if isinstance(state, Mapping))
    history: Any = next(filter(None, (state.get("optimizer_notes") for state in states)), {})
    return {"unstepped": list(history.get("unstepped", ())), "missed_steps": dict(history.get("missed_steps", {}))}
