"""Time in which a job may not run is neither a hang nor a slow step."""

import ctypes
import io
import pdb
import time

import pytest

import lightning_ballast as lb
from lightning_ballast.testing import RankFailure
from tests.support.models import Net
from tests.support.running import at, fit, rank
from tests.support.signalling import from_outside, in_sessions

pytestmark = pytest.mark.slow
WHOLE_JOB, RANK_ALONE = "-$1", "$1"


def suspend(target, seconds, delay=0):
    return from_outside(f"sleep {delay}; kill -STOP -- {target}; sleep {seconds}; kill -CONT -- {target}")


def in_steps(actions):
    return at("on_before_backward", lambda trainer, _: actions.get(trainer.global_step, lambda: None)())


def stop_in_the_debugger():
    class Typist(io.StringIO):
        def readline(self):
            time.sleep(2.5)
            return "continue\n"

    pdb.Pdb(stdin=Typist(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()


def interrupted_in_three_ways():
    actions = {
        7: lambda: suspend(WHOLE_JOB, 3).wait(),
        8: lambda: suspend(RANK_ALONE, 3).wait(),
        9: stop_in_the_debugger,
    }
    callbacks = [lb.Watchdog(floor=1.5), in_steps(actions)]
    return fit("single", Net(12), callbacks, limit_val_batches=0).global_step


def test_a_stop_for_longer_than_the_limit_is_no_hang():
    assert in_sessions(1, interrupted_in_three_ways) == [12]


def suspended_under_a_time_limit(folder):
    callbacks = [lb.Preemption(folder, time_limit=10), in_steps({1: lambda: suspend(WHOLE_JOB, 3).wait()})]
    return fit("single", Net(4), callbacks, limit_val_batches=0).global_step


def test_preemption_does_not_expect_another_step_as_long_as_the_suspension(tmp_path):
    assert in_sessions(1, suspended_under_a_time_limit, tmp_path) == [4]


def hang_after_a_suspension(folder):
    actions = {7: lambda: suspend(WHOLE_JOB, 2).wait(), 8: lambda: time.sleep(1000)}
    fit("single", Net(12), [lb.Watchdog(floor=1), in_steps(actions)], default_root_dir=folder)


def test_a_later_hang_is_still_found(tmp_path):
    with pytest.raises(RankFailure, match="died with exit code 76"):
        in_sessions(1, hang_after_a_suspension, tmp_path)
    assert "Step 8: the run hangs" in (tmp_path / "ballast_incidents.jsonl").read_text()


def suspended_while_one_rank_holds_the_gil():
    """Rank 0 may take 9 s, by a deadline that runs out during the suspension. Rank 1 waits in a step, and has 1.5 s."""

    def score(trainer, _):
        if trainer.global_step == 8:
            suspend(WHOLE_JOB, 8, delay=0.3)
            if rank() == 0:
                ctypes.PyDLL(None).sleep(14)

    callbacks = [lb.Watchdog(floor=1.5), at("on_validation_epoch_end", score)]
    return fit("ddp", Net(12), callbacks, val_check_interval=8).global_step


def test_the_deadline_of_a_rank_that_cannot_answer_moves_too():
    assert in_sessions(2, suspended_while_one_rank_holds_the_gil) == [12, 12]
