"""All that training changes: what the model's and the optimizers' `state_dict` would hold, and the features' state.

A rollback copies and restores all of it. A skipped step does not reach the optimizer, so only its `ForwardState` needs
to be put back.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor

from lightning_ballast.core.phases import Rewindable
from lightning_ballast.shardwise import foreach
from lightning_ballast.strategy import Adapter, Cache, Layout, Shard
from lightning_ballast.strategy.blanks import kinds_of, sizes_and_dtypes
from lightning_ballast.strategy.large_buffers import BufferCopy, is_large
from lightning_ballast.strategy.module_state import BufferListing, ModuleState, ModuleStructure
from lightning_ballast.strategy.optimizer_state import OptimizerStructures


class ForwardState:
    """A copy of what a forward may change, which is the buffers and the extra state."""

    def __init__(self, adapter: Adapter) -> None:
        self._state, self._large_buffers = ModuleState(adapter.module), adapter.large_buffers
        self._structure: ModuleStructure | None = None
        self._listing: BufferListing | None = None
        self._small: dict[str, Tensor] = {}
        """These copies lie beside their buffers."""
        self._large: dict[str, BufferCopy] = {}

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self._small | {name: copy.values for name, copy in self._large.items()}

    @property
    def extra_states(self) -> dict[str, Any]:
        return {} if self._structure is None else self._structure.extra_states

    def take(self) -> None:
        self._state = self._state.renewed()
        self._structure, lives, listing = self._state.look()
        if listing is not self._listing:
            self._sort(listing, lives)
        elif self._small:
            self._copier.copy_(list(compress(lives, self._are_small)))
        self._large = {}
        if self._large_positions:
            self._large = self._large_buffers.copies_of({name: lives[i] for name, i in self._large_positions.items()})

    def put_back(self) -> None:
        if self._structure is not None:
            self._state.rebuild(self._structure)
            lives = self._state.tensors()
            foreach.copy_((lives[name], copy) for name, copy in self._small.items())
            self._large_buffers.put_back({name: lives[name] for name in self._large}, self._large)

    def forget(self) -> None:
        """Call it once the copy is not needed, or the next one of a large buffer has to move it to the host."""
        self._structure, self._large = None, {}

    def _sort(self, listing: BufferListing, lives: list[Tensor]) -> None:
        self._are_small = [not is_large(live) for live in lives]
        self._large_positions = {name: i for i, name in enumerate(listing.plain) if not self._are_small[i]}
        small = dict(compress(zip(listing.plain, lives, strict=True), self._are_small))
        self._listing, self._small = listing, {name: live.clone() for name, live in small.items()}
        self._copier = foreach.Copier(list(self._small.values()), list(small.values()))


@dataclass(frozen=True)
class Scope:
    """The weights and optimizers that a copy covers."""

    weights: Collection[str]
    optimizers: Collection[int]
    """By the numbers that `OptimizerState` gives them."""
    with_the_rest: bool = True
    """Whether it also covers the buffers, the extra state and the features."""


@dataclass(frozen=True)
class SmallState:
    """A copy of all but the large tensors."""

    scope: Scope
    optimizers: OptimizerStructures
    module: tuple[ModuleState, ModuleStructure] | None = None
    step_history: dict[str, Any] | None = None
    marks: Sequence[Any] = ()


class TrainingState:
    """To copy it, keep what `look` returns. To restore it, fill what `restoring` gives."""

    def __init__(self, adapter: Adapter, features: Sequence[Rewindable], excluded: Collection[str] = ()) -> None:
        self.adapter, self._features = adapter, features
        self._module = ModuleState(adapter.module, excluded)
        self._names: Collection[str] | None = None

    def look(self, scope: Scope) -> tuple[SmallState, list[Tensor], list[Any]]:
        """Returns the copy of the small state, the values of the `shards` in their order, and a signature.

        While the signature is equal, so are the shards' keys, layouts and dtypes. This does not make the shards.
        """
        updates = self.adapter.updates
        optimizers, moments, listings = updates.state.look(scope.optimizers)
        if scope.weights != self._names:
            self._names, self._weights = scope.weights, self._views_of(scope.weights)
        weights, kinds = self._weights.get()
        tensors = weights + moments
        signature: list[Any] = [scope.weights, kinds, sizes_and_dtypes(weights), *listings]
        if not scope.with_the_rest:
            return SmallState(scope, optimizers), tensors, signature
        self._module = self._module.renewed()
        structure, buffers, listing = self._module.look()
        tensors += buffers
        signature.append(listing)
        for feature in self._features:
            large = feature.large_tensors()
            tensors += large.values()
            signature += [list(large), sizes_and_dtypes(large.values())]
        marks = [feature.mark() for feature in self._features]
        small = SmallState(scope, optimizers, (self._module, structure), updates.step_history(), marks)
        return small, tensors, signature

    def _views_of(self, names: Collection[str]) -> Cache[tuple[list[Tensor], list[Any]]]:
        shards = [shard for name, shard in self.adapter.weights.items() if name in names]
        keys = [shard.cache_key for shard in shards]
        return Cache(lambda: (values := [shard.read() for shard in shards], kinds_of(values)), keys)

    def shards(self, scope: Scope) -> dict[str, Shard]:
        shards = {f"weight/{name}": shard for name, shard in self.adapter.weights.items() if name in scope.weights}
        for key, shard in self.adapter.updates.state.shards(scope.optimizers).items():
            shards[f"optimizer/{key}"] = shard
        if scope.with_the_rest:
            # Ranks may have their own values, as with BatchNorm.
            own = {f"buffer/{name}": tensor for name, tensor in self._module.tensors().items()}
            for index, feature in enumerate(self._features):
                own |= {f"{index}/{key}": tensor for key, tensor in feature.large_tensors().items()}
            shards |= {key: Shard(key, Layout.private(t.shape), partial(Tensor.detach, t)) for key, t in own.items()}
        return shards

    @contextmanager
    def restoring(self, small: SmallState) -> Iterator[dict[str, Shard]]:
        """The block writes the copied values into the shards that it is given. Enter it on all ranks."""
        updates = self.adapter.updates
        with self.adapter.edit_weights():
            updates.state.rebuild(small.optimizers)
            if small.module is not None:
                self._module, structure = small.module  # A module that has joined since keeps its buffers.
                self._module.rebuild(structure)
                for feature, mark in zip(self._features, small.marks, strict=True):
                    feature.rewind(mark)
            yield self.shards(small.scope)
            if small.step_history is not None:
                updates.load_step_history(small.step_history)
