"""A copy of the training state. Each rank keeps its own values, and its share of the replicated ones."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.callbacks.recovery.vaults import Vault
from lightning_ballast.core.training_state import Scope, TrainingState
from lightning_ballast.shardwise.buckets import buckets
from lightning_ballast.shardwise.placement import share_out
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.strategy import Group, Layout, Shard


class Share:
    """What falls to this rank. It serves for as long as the state's signature is the same, and holds no tensor."""

    def __init__(self, shards: Mapping[str, Shard], group: Group, signature: list[Any]) -> None:
        self.signature, self.all_keys = signature, list(shards)
        replicated = [replace(s, name=key) for key, s in shards.items() if s.layout.replicated and s.layout.numel]
        self.layouts = share_out(replicated, group) if group.size > 1 else {}
        """How the replicated shards are shared out."""
        positions = {key: position for position, key in enumerate(shards) if _has_some(self.layouts.get(key))}
        self.keys, self._positions = list(positions), list(positions.values())
        own = list(enumerate(self.keys))
        self._cuts = [
            (index, self.layouts[key]) for index, key in own if key in self.layouts and self.layouts[key].ranges
        ]
        self.nbytes = sum(tensor.nbytes for tensor in self.of([shard.read() for shard in shards.values()]))

    def of(self, tensors: list[Tensor]) -> list[Tensor]:
        """Takes the values of all the shards, and returns those of the `keys`."""
        own = list(map(tensors.__getitem__, self._positions))
        for index, layout in self._cuts:
            own[index] = layout.cut(own[index].data)
        return own


class Snapshot:
    @torch.no_grad()
    def __init__(self, state: TrainingState, scope: Scope, vault: Vault, step: int, earlier: Share | None) -> None:
        """Taking one needs no other rank. An `earlier` snapshot's share saves most of the time, if it still fits."""
        self.step, self.vault, self._state = step, vault, state
        self._small, tensors, signature = state.look(scope)
        fits = earlier is not None and earlier.signature == signature
        self.share = earlier if earlier and fits else Share(state.shards(scope), state.adapter.group, signature)
        vault.write(self.share.keys, self.share.of(tensors))

    def restore(self) -> None:
        """Call it on all ranks."""
        layouts, group = self.share.layouts, self._state.adapter.group
        with self._state.restoring(self._small) as shards:
            keys = [key for key in self.share.all_keys if key in shards]  # An optimizer may have been replaced since.
            for key in keys:
                if key not in layouts:
                    shards[key].read().data.copy_(self.vault.read(key))
            for bucket in buckets([key for key in keys if key in layouts], lambda key: layouts[key].numel):
                parts = {key: self._part(key, shards[key].read().dtype) for key in bucket}
                for key, full in deliver(parts, {key: shards[key].layout for key in bucket}, group):
                    shards[key].read().data.copy_(full)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's share of each, by name."""
        for key in self.share.keys:
            if key.startswith("weight/"):
                yield key.removeprefix("weight/"), self.vault.read(key)

    def _part(self, key: str, dtype: torch.dtype) -> Part:
        layout = self.share.layouts[key]
        values = self.vault.read(key) if _has_some(layout) else torch.empty(0, dtype=dtype)
        return Part(layout, values.reshape(layout.local_shape))


def _has_some(layout: Layout | None) -> bool:
    """A shard that is not shared out is all this rank's."""
    return layout is None or (layout.counted and all(layout.local_shape))
