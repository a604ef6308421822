"""What the ranks learn of one another when one of them fails."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import lightning_ballast as lb
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.store import all_present


class NeedsTwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")


def holding_a_lock():
    error = OSError("503 Slow Down")
    error.connection = threading.Lock()
    return error


def all_ranks():
    return Group.of_this_job(torch.device("cpu"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("failing", [0, 1])
def test_any_exception_reaches_the_other_ranks(failing):
    group = all_ranks()
    for error, elsewhere in (
        (KeyError("503 Slow Down"), KeyError),
        (NeedsTwoArguments(503, "Slow Down"), lb.BallastError),
        (holding_a_lock(), lb.BallastError),
    ):
        kind = type(error) if group.rank == failing else elsewhere
        with pytest.raises(kind, match="503 Slow Down"), group.failing_together():
            if group.rank == failing:
                raise error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_was_present_earlier_does_not_count_again(absent):
    """The store outlives the first call here as it outlives a restart under torchrun."""
    group = all_ranks()
    for _ in range(2):
        assert all_present(group, "test", 20)
        dist.barrier()
        assert group.rank == absent or not all_present(group, "test", 0.2)
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_comes_after_the_others_have_given_up_finds_them_gone(late):
    group = all_ranks()
    for turn in (1 - late, late):
        assert group.rank != turn or not all_present(group, "test", 0.1)
        dist.barrier()


@pytest.mark.ranks(2)
def test_a_call_that_a_kill_has_left_open_counts_for_nothing():
    group, store = all_ranks(), dist.PrefixStore("ballast/roll-call/killed", dist.distributed_c10d._get_default_store())
    if group.rank == 0:
        store.set("newest", '"before-the-restart"')
        store.add("before-the-restart/present", 1)
    dist.barrier()
    time.sleep(0.2 * (group.rank == 0))  # The other rank answers the old call first.
    assert all_present(group, "killed", 20)


@pytest.mark.ranks(2)
def test_ranks_that_wait_at_different_places_do_not_meet():
    group = all_ranks()
    assert not all_present(group, f"place-{group.rank}", 0.2)
