"""A copy of the training state. Each rank keeps its own values, and its share of the replicated ones."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lightning_ballast.callbacks.recovery.vaults import Vault
from lightning_ballast.core.training_state import Scope, TrainingState
from lightning_ballast.shardwise.buckets import buckets
from lightning_ballast.shardwise.placement import share_out
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.strategy import Group, Layout, Shard


class Snapshot:
    @torch.no_grad()
    def __init__(self, state: TrainingState, scope: Scope, vault: Vault, step: int) -> None:
        """Taking one needs no other rank."""
        self.step, self.vault, self._state = step, vault, state
        self._small, shards = state.small(scope), state.shards(scope)
        self._layouts, values = _own_values(shards, state.adapter.group)
        self._keys = list(values)
        self.local_bytes = sum(tensor.nbytes for tensor in values.values())
        # A vault may still be copying during the next forward, which writes to buffers.
        buffers = [key for key in shards if key.startswith("buffer/")]
        vault.write(values | {key: values[key].clone() for key in buffers if values[key].is_cuda})

    def restore(self) -> None:
        """Call it on all ranks."""
        with self._state.restoring(self._small) as shards:
            keys = [key for key in self._keys if key in shards]  # An optimizer may have been replaced since.
            for key in keys:
                if key not in self._layouts:
                    shards[key].read().data.copy_(self.vault.read(key))
            shared_out = [key for key in keys if key in self._layouts]
            for bucket in buckets(shared_out, lambda key: self._layouts[key].numel):
                parts = {key: self._part(key) for key in bucket}
                for key, full in deliver(parts, {key: shards[key].layout for key in bucket}, self._state.adapter.group):
                    shards[key].read().data.copy_(full)

    def _part(self, key: str) -> Part:
        layout = self._layouts[key]
        return Part(layout, self.vault.read(key).reshape(layout.local_shape))


def snapshot_bytes(state: TrainingState, scope: Scope) -> int:
    """Returns what a snapshot would take on this rank."""
    return sum(tensor.nbytes for tensor in _own_values(state.shards(scope), state.adapter.group)[1].values())


def _own_values(shards: Mapping[str, Shard], group: Group) -> tuple[dict[str, Layout], dict[str, Tensor]]:
    """How the replicated shards are shared out, and views of all that falls to this rank."""
    shared = [replace(s, name=key) for key, s in shards.items() if s.layout.replicated and s.layout.numel]
    layouts = share_out(shared, group) if group.size > 1 else {}
    values = {key: shard.read().data for key, shard in shards.items()}
    for key, layout in layouts.items():
        values[key] = (
            layout.cut(values[key]) if layout.counted and all(layout.local_shape) else values[key].new_empty(0)
        )
    return layouts, values
