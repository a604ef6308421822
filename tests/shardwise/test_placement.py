"""How replicated tensors are shared out among the ranks."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ballast.shardwise.transfer import place
from lightning_ballast.strategy import Group, Layout, Shard

shapes = st.lists(st.lists(st.integers(0, 6), max_size=3).map(tuple), min_size=1, max_size=8)


@given(shapes, st.integers(2, 9))
def test_sharded_placement_gives_each_element_one_owner_and_each_rank_a_fair_share(shapes, ranks):
    owners = [torch.zeros(shape) for shape in shapes]
    longest_row = max(math.prod([size for size in shape if size != 1][1:]) for shape in shapes)
    for rank in range(ranks):
        group = Group(rank, ranks, torch.device("cpu"))
        parameter = torch.nn.Parameter()
        shards = [Shard(str(i), Layout.whole(shape, group), None, (), parameter) for i, shape in enumerate(shapes)]
        layouts = place(shards, "sharded", group)
        held = sum(layout.cut(owners[int(name)]).add_(1).numel() for name, layout in layouts.items())
        assert held <= sum(owner.numel() for owner in owners) / ranks + longest_row + 1
    assert all((owner == 1).all() for owner in owners)
