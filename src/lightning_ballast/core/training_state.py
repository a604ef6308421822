"""All that training changes, in the form in which a rollback copies and restores it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_ballast.core.phases import Rewindable
from lightning_ballast.core.run import Run
from lightning_ballast.strategy import Layout, Shard
from lightning_ballast.strategy.optimizer_state import StateStructure


@dataclass(frozen=True)
class SmallState:
    """A copy of all but the large tensors."""

    optimizers: StateStructure
    step_history: dict[str, Any]
    marks: list[Any]


class TrainingState:
    """Weights, buffers, optimizer state, and the state of the features. To copy it, copy `small` and the `shards`."""

    def __init__(self, run: Run, excluded: Collection[str] = ()) -> None:
        self.adapter, self._excluded = run.adapter, excluded
        self._features = [phases for phases in run.phases.values() if isinstance(phases, Rewindable)]

    def small(self) -> SmallState:
        updates = self.adapter.updates
        return SmallState(updates.state.structure(), updates.step_history(), [each.mark() for each in self._features])

    def shards(self) -> dict[str, Shard]:
        adapter = self.adapter
        left_out = adapter.updates.constant.union(self._excluded)
        shards = {f"model/{name}": shard for name, shard in adapter.weights.items() if name not in left_out}
        # Ranks may have their own values, as with BatchNorm.
        for name, shard in adapter.buffers.items():
            if name not in left_out:
                shards[f"model/{name}"] = replace(shard, layout=Layout.private(shard.layout.local_shape))
        shards |= {f"optimizer/{key}": shard for key, shard in adapter.updates.state.shards().items()}
        for index, feature in enumerate(self._features):
            for key, tensor in feature.large_tensors().items():
                shards[f"{index}/{key}"] = Shard(key, Layout.private(tensor.shape), partial(Tensor.detach, tensor))
        return shards

    @contextmanager
    def restoring(self, small: SmallState) -> Iterator[dict[str, Shard]]:
        """The block writes the copied values into the shards that it is given. Enter it on all ranks."""
        for feature, mark in zip(self._features, small.marks, strict=True):
            feature.rewind(mark)
        with self.adapter.edit_weights():
            self.adapter.updates.state.rebuild(small.optimizers)
            yield self.shards()
            self.adapter.updates.load_step_history(small.step_history)
