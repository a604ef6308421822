"""Real ranks that are reused, and what they report of a failure."""

import ctypes
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import lightning_ballast as lb
from lightning_ballast.testing import RankFailure, Workers, engine_trainer
from tests.support.models import Ramp
from tests.support.running import fit


def total_and_process(value):
    total = torch.tensor(value + dist.get_rank())
    dist.all_reduce(total)
    return total.item(), os.getpid()


def waits_for_rank_one(what_it_does):
    if dist.get_rank() == 1:
        what_it_does()
    dist.barrier()


def run_a_trainer():
    fit("ddp", Ramp(1))


def naps():
    time.sleep(60)


def raises():
    raise KeyError("no such luck")


def crashes():
    ctypes.string_at(0)


def test_workers_are_reused():
    with Workers(2) as workers:
        first, second = workers.run(total_and_process, 1), workers.run(total_and_process, value=1)
    assert first == second
    assert [total for total, _ in first] == [3, 3]
    for _, process in first:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (naps, r"did not finish in 3 s.*rank 0 is stuck.*in barrier.*rank 1 is stuck.*in naps"),
        (raises, r"rank 0 is stuck.*in waits_for_rank_one.*rank 1 raised.*KeyError: 'no such luck'"),
        (crashes, r"rank 0 .*waits_for_rank_one.*rank 1 died with exit code -11.*in crashes"),
    ],
)
def test_a_failure_shows_each_ranks_stack_and_the_workers_recover(fault, report):
    with Workers(2) as workers:
        workers.run(run_a_trainer)  # which resets signal handlers, and imports what the short limit must not cover
        workers.timeout = 3
        with pytest.raises(RankFailure, match=f"(?s){report}"):
            workers.run(waits_for_rank_one, fault)
        workers.timeout = 60
        assert [total for total, _ in workers.run(total_and_process, 2)] == [5, 5]


def test_bad_requests_are_explained():
    with pytest.raises(lb.ConfigurationError, match="top level of a module"):
        Workers(2).run(lambda: None)
    with pytest.raises(lb.ConfigurationError, match=r"'zero3'; got 'zero4'"):
        engine_trainer("zero4")


ORPHANING = """
import os, time
from lightning_ballast.testing import Workers

if __name__ == "__main__":
    with Workers(2) as workers:
        workers.run(os.getpid)
        print("started", flush=True)
        workers.run(time.sleep, 60)
"""


def test_busy_ranks_end_when_their_parent_is_killed(tmp_path):
    (script := tmp_path / "parent.py").write_text(ORPHANING)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        assert "started\n" in parent.stdout  # The gloo of torch 2.10 prints lines of its own first.
        time.sleep(0.5)
        parent.kill()
        # The ranks have inherited the pipe, so it ends only when the last of them does.
        assert parent.communicate(timeout=20)[0] == ""
