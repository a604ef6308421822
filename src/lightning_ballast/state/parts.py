"""The training state is a set of named parts, each of which says how it is copied and put back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from typing_extensions import override

from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.strategy import Adapter, ShardedModel
from lightning_ballast.strategy.fingerprints import Fingerprints


class StateView(NamedTuple):
    """A part of the state at one moment."""

    mark: Any
    tensors: dict[str, Tensor]
    """Its `large_tensors`, which are not copied yet."""
    signature: Any
    """While it is equal, so are the tensors' keys, shapes, dtypes and devices."""


class Rewindable:
    """A part of the training state. Phases that derive from it go back with the weights in a rollback."""

    def mark(self) -> Any:
        """Returns all that state but for `large_tensors`. The result must not change afterwards."""

    def rewind(self, mark: Any) -> None:
        """Goes back to `mark`. The `large_tensors` are filled in next."""

    def large_tensors(self) -> dict[str, Tensor]:
        """Returns this rank's tensors that a snapshot copies."""
        return {}

    def replicated_tensors(self) -> Collection[str]:
        """Returns the keys of those that are the same on all ranks, so that each rank need copy only a share."""
        return ()

    def view(self) -> StateView:
        """Returns all that a copy needs. Override it only where that saves time."""
        tensors = self.large_tensors()
        return StateView(self.mark(), tensors, (list(tensors), kinds_of(tensors.values())))


class Tally(Rewindable):
    """A part that adds up the steps' results for the user, such as a metric. It has no large tensors."""

    def progress(self) -> object:
        """Returns a value that changes when code outside the steps has added to it, or has reset it."""


@dataclass(frozen=True)
class TrainingState(Rewindable):
    """Several parts as one. They are rewound in their order, and a tensor's key starts with its part's name."""

    parts: Mapping[str, Rewindable]

    @override
    def mark(self) -> list[Any]:
        return self.view().mark

    @override
    def view(self) -> StateView:
        views = {name: part.view() for name, part in self.parts.items()}
        tensors = {f"{name}/{key}": tensor for name, view in views.items() for key, tensor in view.tensors.items()}
        return StateView(
            [view.mark for view in views.values()], tensors, {name: views[name].signature for name in views}
        )

    @override
    def rewind(self, mark: list[Any]) -> None:
        for part, own in zip(self.parts.values(), mark, strict=True):
            part.rewind(own)

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        parts = self.parts.items()
        return {f"{name}/{key}": tensor for name, part in parts for key, tensor in part.large_tensors().items()}

    @override
    def replicated_tensors(self) -> set[str]:
        return {f"{name}/{key}" for name, part in self.parts.items() for key in part.replicated_tensors()}


class Weights(Rewindable):
    """The master values of some parameters."""

    def __init__(self, model: ShardedModel, names: Collection[str]) -> None:
        self._shards = {name: shard for name, shard in model.weights.items() if name in names}

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        return {name: shard.read() for name, shard in self._shards.items()}

    @override
    def replicated_tensors(self) -> list[str]:
        return [name for name, shard in self._shards.items() if shard.layout.replicated]


def mark_parameters(adapter: Adapter, only: Collection[str] | None = None) -> Callable[[], None]:
    """Copies them to the host, and returns a function that puts back those that have changed. All ranks call both."""
    parameters = {name for name, shard in adapter.weights.items() if shard.parameter is not None}
    weights = Weights(adapter, parameters if only is None else parameters.intersection(only))
    copies, fingerprints = Copies(weights.large_tensors()), Fingerprints(weights.large_tensors, on_host=True)

    def put_back() -> None:
        with adapter.edit_weights():
            now = weights.large_tensors()
            copies.put_back({name: now[name] for name in fingerprints.changed(now)})

    return put_back


def kinds_of(tensors: Collection[Tensor]) -> list[list[Any]]:
    """The shapes, dtypes and devices. Three lists are far cheaper to make than a tuple for each tensor."""
    return [[each.shape for each in tensors], [each.dtype for each in tensors], [each.device for each in tensors]]
