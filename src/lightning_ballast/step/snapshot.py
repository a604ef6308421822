"""The whole training state at one moment, to go back to in place."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from lightning_ballast.shardwise.stores import Store
from lightning_ballast.shardwise.tensor_copies import TensorCopies, own_values
from lightning_ballast.step.phases import Participant
from lightning_ballast.strategy import Adapter, Layout, Shard


class TrainingState:
    """Weights, buffers, optimizer state, and what the participants rewind."""

    def __init__(self, adapter: Adapter, participants: Sequence[Participant], excluded: Collection[str]) -> None:
        self.adapter, self.participants, self._excluded = adapter, participants, excluded

    def shards(self) -> dict[str, Shard]:
        adapter = self.adapter
        left_out = adapter.updates.constant.union(self._excluded)
        shards = {f"model/{name}": shard for name, shard in adapter.weights.items() if name not in left_out}
        # Ranks may have their own values, as with BatchNorm.
        for name, shard in adapter.buffers.items():
            if name not in left_out:
                shards[f"model/{name}"] = replace(shard, layout=Layout.private(shard.layout.local_shape))
        shards |= {f"optimizer/{key}": shard for key, shard in adapter.updates.state.shards().items()}
        for index, participant in enumerate(self.participants):
            for key, tensor in participant.rewound_tensors().items():
                shards[f"{index}/{key}"] = Shard(key, Layout.private(tensor.shape), partial(Tensor.detach, tensor))
        return shards

    def local_bytes(self) -> int:
        """What a snapshot would take on this rank."""
        return sum(tensor.nbytes for tensor in own_values(self.shards(), self.adapter.group)[1].values())


class Snapshot:
    def __init__(self, state: TrainingState, store: Store, step: int) -> None:
        """No communication."""
        self.step, self.store, self._state = step, store, state
        updates = state.adapter.updates
        self._outline, self._notes = updates.state.outline(), updates.notes()
        self._marks = [participant.mark() for participant in state.participants]
        shards = state.shards()
        buffers = [key for key, shard in shards.items() if key.startswith("model/") and shard.parameter is None]
        self._copies = TensorCopies(shards, state.adapter.group, store, buffers)
        self.local_bytes = self._copies.local_bytes

    def restore(self) -> None:
        """A collective."""
        adapter = self._state.adapter
        for participant, mark in zip(self._state.participants, self._marks, strict=True):
            participant.rewind(mark)
        with adapter.edit_weights():
            adapter.updates.state.rebuild(self._outline)
            self._copies.write_back(self._state.shards())
            adapter.updates.load_notes(self._notes)
        for participant in self._state.participants:
            participant.after_rollback()
