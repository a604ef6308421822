"""A job in the ranks' threads ends the same way for all of them, whatever goes wrong."""

import threading
import uuid
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_ballast.strategy import Group, background_job
from lightning_ballast.strategy.background_job import BackgroundJob
from lightning_ballast.strategy.store import JsonStore
from tests.support.running import collectives_so_far, from_all_ranks, rank


@contextmanager
def new_job(**limits):
    group, name = Group.of_this_job(torch.device("cpu")), from_all_ranks(uuid.uuid4().hex)[0]
    store = JsonStore.of(group, name)
    store.timeout = 0
    quick = {"BEAT_SECONDS": 0.02, "SILENT_BEATS": 1000, "_FAREWELL_SECONDS": 0.1}
    with mock.patch.multiple(background_job, **quick | limits):
        yield BackgroundJob(group, store, "job", lambda: f"from {group.rank}")


@pytest.mark.ranks(2)
def test_the_ranks_meet_with_no_collective():
    told = []
    with new_job() as job:
        before = collectives_so_far()
        job.start(lambda: told.append(job.from_rank_0(rank)) or job.meet(), undo=pytest.fail)
        assert job.wait() == (0, None, "from 0")
    assert (told, collectives_so_far()) == ([0], before)


@pytest.mark.ranks(2)
def test_a_failure_on_one_rank_is_undone_on_rank_0():
    undone = []
    with new_job() as job:
        job.start(lambda: job.meet() if rank() == 0 else 1 / 0, undo=lambda: undone.append(True))
        assert job.wait() == (1, "ZeroDivisionError: division by zero", "from 1")
    assert undone == [True] * (rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("absent", [0, 1])
def test_nobody_waits_for_a_rank_that_is_gone(absent):
    with new_job(SILENT_BEATS=25, MOST_BEATS=100) as job:
        if rank() != absent:
            job.start(job.meet, undo=pytest.fail)
            ending = job.wait()
            assert ending.rank == absent and "no sign of life" in ending.failure


@pytest.mark.ranks(2)
def test_nobody_waits_for_a_disk_that_hangs():
    disk = threading.Event()
    with new_job(SILENT_BEATS=25, MOST_BEATS=10) as job:
        job.start(lambda: (rank() == 0 or disk.wait()) and job.meet(), undo=lambda: None)
        (ending,) = set(from_all_ranks(job.wait()))
    disk.set()
    assert "has not finished" in ending.failure


def test_nobody_waits_for_a_store_that_has_gone():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store = JsonStore(dist.TCPStore("127.0.0.1", server.port), "test")
    job = BackgroundJob(Group(1, 2, torch.device("cpu")), store, "job", lambda: None)
    job.start(job.meet, undo=pytest.fail)
    del server
    assert "does not answer" in job.wait().failure
