"""A copy of some shards, in which each rank keeps its own values and its share of the replicated ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lightning_ballast.shardwise.buckets import buckets
from lightning_ballast.shardwise.placement import share_out
from lightning_ballast.shardwise.stores import Store
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.strategy import Group, Layout, Shard


def own_values(shards: Mapping[str, Shard], group: Group) -> tuple[dict[str, Layout], dict[str, Tensor]]:
    """How the replicated shards are shared out, and views of all that falls to this rank."""
    shared = [replace(s, name=key) for key, s in shards.items() if s.layout.replicated and s.layout.numel]
    layouts = share_out(shared, group) if group.size > 1 else {}
    values = {key: shard.read().data for key, shard in shards.items()}
    for key, layout in layouts.items():
        values[key] = (
            layout.cut(values[key]) if layout.counted and all(layout.local_shape) else values[key].new_empty(0)
        )
    return layouts, values


class TensorCopies:
    @torch.no_grad()
    def __init__(self, shards: Mapping[str, Shard], group: Group, store: Store, volatile: Collection[str]) -> None:
        """No communication."""
        self._group, self._store = group, store
        self._layouts, values = own_values(shards, group)
        self._keys = list(values)
        self.local_bytes = sum(tensor.nbytes for tensor in values.values())
        # A store may still be copying during the next forward, which writes to buffers.
        store.write(values | {key: values[key].clone() for key in volatile if values[key].is_cuda})

    def write_back(self, shards: Mapping[str, Shard]) -> None:
        """A collective, if any were replicated."""
        for key in self._keys:
            if key not in self._layouts:
                live, kept = shards[key].read().data, self._store.read(key)
                if live.shape == kept.shape:  # a buffer may have grown
                    live.copy_(kept)
        for bucket in buckets(self._layouts, lambda key: self._layouts[key].numel):
            parts = {key: self._part(key) for key in bucket}
            for key, full in deliver(parts, {key: shards[key].layout for key in bucket}, self._group):
                shards[key].read().data.copy_(full)

    def _part(self, key: str) -> Part:
        layout = self._layouts[key]
        return Part(layout, self._store.read(key).reshape(layout.local_shape))
