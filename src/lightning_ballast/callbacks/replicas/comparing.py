"""Compares the copies of each weight, and overwrites those that a majority outvotes."""

from collections import Counter
from dataclasses import dataclass

import torch

from lightning_ballast.strategy import Adapter, Group, Shard
from lightning_ballast.strategy.changes import checksum


@dataclass(frozen=True)
class Mismatch:
    """One part of one parameter, whose copies differ."""

    name: str
    ranks: list[int]
    """Those outside the majority, or all that hold the part if there is none."""
    source: int | None
    """A rank in the majority."""


def find_mismatches(shards: list[Shard], group: Group) -> list[Mismatch]:
    """Call it on all ranks. While all is well, it takes one all-reduce of one number for each tensor."""
    own = torch.stack([checksum(shard.read()).to(group.device) for shard in shards])
    # One copy weighs as much as all others together, so equal copies cancel, whichever ranks hold them.
    weights = [shard.layout.replicas - 1 if shard.layout.counted else -1 for shard in shards]
    if not (unequal := group.sum_(own * own.new_tensor(weights)).nonzero().flatten().tolist()):
        return []
    found = {(shards[index].name, shards[index].layout.ranges): own[index].item() for index in unequal}
    copies: dict[tuple[str, object], dict[int, int]] = {}
    for rank, checksums in enumerate(group.gather_objects(found)):
        for part, value in checksums.items():
            copies.setdefault(part, {})[rank] = value
    return [_vote(name, by_rank) for (name, _), by_rank in copies.items() if len(set(by_rank.values())) > 1]


def repair(mismatches: list[Mismatch], adapter: Adapter) -> None:
    """Call it on all ranks. The outvoted ranks get the majority's weights, and its optimizer state for them."""
    group = adapter.group
    with adapter.edit_weights():
        for mismatch in mismatches:
            assert mismatch.source is not None
            own = [adapter.weights[mismatch.name].read().data, *adapter.updates.state_of(mismatch.name)]
            kinds = group.gather_objects([(tensor.shape, tensor.dtype) for tensor in own])[mismatch.source]
            for index, (shape, dtype) in enumerate(kinds):
                values = torch.empty(shape, dtype=dtype, device=group.device)
                if group.rank == mismatch.source:
                    values.copy_(own[index])
                group.broadcast_(values.view(-1).view(torch.uint8), mismatch.source)
                # An optimizer may keep a parameter's state on one rank alone, and then only the weight is copied.
                if group.rank in mismatch.ranks and (index == 0 or len(own) == len(kinds)):
                    own[index].copy_(values)


def _vote(name: str, checksums: dict[int, int]) -> Mismatch:
    usual, votes = Counter(checksums.values()).most_common(1)[0]
    if 2 * votes <= len(checksums):
        return Mismatch(name, list(checksums), None)
    source = next(rank for rank, value in checksums.items() if value == usual)
    return Mismatch(name, [rank for rank, value in checksums.items() if value != usual], source)
