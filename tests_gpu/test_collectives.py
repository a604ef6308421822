"""Each of Ballast's collectives reaches the backend, with the dtypes and devices that it uses in a run."""

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.shardwise.transfer import Part, redistribute
from lightning_ballast.strategy import Group, Layout, gather_batch
from lightning_ballast.strategy.store import all_present
from tests.jobs.test_all_together import test_in_shuffled_orders  # noqa: F401
from tests.support.models import Net
from tests.support.running import (
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    on_engines,
)


def all_ranks():
    return Group.of_this_job(torch.device("cuda", torch.cuda.current_device()))


def issued(collective, *arguments):
    before = collectives_so_far()
    result = collective(*arguments)
    assert collectives_so_far() > before
    return result


@pytest.mark.ranks(2)
def test_the_small_collectives():
    group = all_ranks()
    ranks, own = list(range(group.size)), torch.tensor(group.rank, dtype=group.statistics_dtype)
    assert issued(group.sum_, own.to(group.device) + 1).item() == sum(ranks) + group.size
    assert issued(group.broadcast_, own.to(group.device, copy=True), group.size - 1).item() == group.size - 1
    assert issued(group.gather, own.to(torch.uint8)).tolist() == ranks
    assert issued(group.gather_later, own)() == ranks
    assert issued(group.gather_objects, {"rank": group.rank}) == [{"rank": each} for each in ranks]
    assert issued(group.any, [group.rank == 0, False]) == [True, False]
    assert all_present(group, "test", 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.ranks(2)
def test_parts_are_gathered_to_the_bit(dtype, on_host):
    group, full = all_ranks(), (torch.arange(-7.0, 8.0) * 1.7).view(3, 5).to(dtype)
    share = -(-15 // group.size)
    layouts = {
        "spread": Layout.flat_range((3, 5), group.rank * share, (group.rank + 1) * share),
        "on the first rank": Layout((3, 5), source=0) if group.rank == 0 else Layout.on_rank((3, 5), 0, group),
    }
    place = "cpu" if on_host else group.device
    parts = {name: Part(layout, layout.cut(full).to(place)) for name, layout in layouts.items()}
    views = redistribute(parts, dict.fromkeys(parts, Layout.whole((3, 5), group)), group)
    delivered = issued(dict, ((name, view.clone()) for name, view in views))
    assert_close(delivered, dict.fromkeys(parts, full), 0)


@pytest.mark.ranks(2)
def test_a_gathered_batch_and_its_gradient():
    group = all_ranks()
    own = torch.full((group.rank + 1, 2), float(group.rank), device=group.device, requires_grad=True)
    gathered = issued(gather_batch, own, group.rank, group)
    issued(gathered.sum().backward)
    assert gathered[:, 0].tolist() == [0, 1, 1][: 2 * group.size - 1]
    assert_close(own.grad, torch.full_like(own, group.size), 0)


@on_engines("ddp", "fsdp1", "fsdp2", "zero2")
def test_a_step_issues_its_one_all_reduce(engine):
    def in_a_step(callbacks):
        counts = []
        fit(engine, Net(4), [*callbacks, at("on_train_batch_end", lambda *_: counts.append(collectives_so_far()))])
        return counts[3] - counts[2]

    assert (
        in_a_step([lb.EMA(), lb.GradientClip(), lb.NonFiniteGuard()]) == in_a_step([]) + collectives_added_to_a_step()
    )
