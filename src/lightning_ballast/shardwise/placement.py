"""Which rank keeps Ballast's copy of a tensor that the engine replicates."""

from collections.abc import Iterable

from lightning_ballast.strategy import Group, Layout, Shard

PLACEMENTS = ("sharded", "rank0")
LIKE_THE_WEIGHTS = "everywhere"
"""For a copy that each rank needs at each step."""


def place(shards: Iterable[Shard], placement: str, group: Group) -> dict[str, Layout]:
    """A layout for each shard's copy. What the engine shards stays as the engine has it."""
    layouts, to_share_out = {}, []
    for shard in shards:
        if not shard.layout.replicated or group.size == 1 or placement == LIKE_THE_WEIGHTS:
            layouts[shard.name] = shard.layout
        # Buffers such as BatchNorm's differ between ranks, and rank 0's are the ones that a checkpoint stores.
        elif placement == "rank0" or shard.parameter is None or not shard.layout.numel:
            layouts[shard.name] = Layout.on_rank(shard.layout.shape, 0, group)
        else:
            to_share_out.append(shard)
    return layouts | share_out(to_share_out, group)


def share_out(shards: list[Shard], group: Group) -> dict[str, Layout]:
    """Lays the tensors end to end and cuts that into equal shares.

    Cuts fall between rows, since a range of rows is a view whatever the memory format.
    """
    total = sum(shard.layout.numel for shard in shards)
    layouts, offset = {}, 0
    for shard in shards:
        shape, numel = shard.layout.shape, shard.layout.numel
        dim = next((dim for dim, size in enumerate(shape) if size > 1), None)
        rows = 1 if dim is None else shape[dim]
        row_size = numel // rows
        # A row belongs to the rank in whose share it starts.
        first_owner, last_owner = (start * group.size // total for start in (offset, offset + numel - row_size))
        if dim is None or first_owner == last_owner:
            layouts[shard.name] = Layout.on_rank(shape, first_owner, group)
        else:
            start, stop = (
                min(max(_divide_up(_divide_up(rank * total, group.size) - offset, row_size), 0), rows)
                for rank in (group.rank, group.rank + 1)
            )
            layouts[shard.name] = Layout(shape, ((0, 1),) * dim + ((start, stop),))
        offset += numel
    return layouts


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
