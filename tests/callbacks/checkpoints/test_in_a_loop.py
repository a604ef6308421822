"""`Checkpoints` in a loop with no Trainer."""

import os
import signal

import pytest

import lightning_ballast as lb
from tests.callbacks.checkpoints.running import Crash, as_in_a_new_process, crash, saved_steps
from tests.support.looping import LOOP_ENGINES, Job
from tests.support.running import assert_close, logged_messages, on_engines, rank
from tests.support.signalling import last_rank


def program(engine, folder, steps=7, *, start=None, crash_at=None, signal_at=None):
    """Returns the step that it has begun at, and the weights."""
    job = Job(engine, [] if folder is None else [lb.Checkpoints(folder, every_n_steps=2), lb.EMA(0.5)])
    with job.loop as loop:
        loop.load(start)
        first = loop.global_step
        for step in loop.batches(range(first, steps)):
            if step == crash_at:
                raise Crash
            if (step, rank()) == (signal_at, last_rank()):
                os.kill(os.getpid(), signal.SIGTERM)
            job.train(step + 1)
    return first, job.weights()


@on_engines(*LOOP_ENGINES)
def test_it_goes_on_after_a_crash_and_after_a_signal(engine, tmp_path):
    crash(program, engine, tmp_path, crash_at=3)
    with pytest.raises(SystemExit, match="143"):
        program(engine, tmp_path, signal_at=4)
    first, weights = program(engine, tmp_path)
    assert (first, saved_steps(tmp_path)) == (5, [5, 6, 7])
    assert_close(weights, program(engine, None)[1], 0)
    as_in_a_new_process()
    assert (program(engine, tmp_path)[0], saved_steps(tmp_path)) == (7, [5, 6, 7])


def test_a_load_before_the_first_step_is_a_starting_point(tmp_path):
    program("single", tmp_path / "earlier", 3)
    start = lb.latest_checkpoint(tmp_path / "earlier")
    crash(program, "single", tmp_path / "run", start=start, crash_at=5)
    with logged_messages() as messages:
        first, weights = program("single", tmp_path / "run", start=start)
    assert first == 4
    assert "has started from before" in messages[-1]
    assert_close(weights, program("single", None)[1], 0)


def test_a_later_load_is_obeyed_and_a_restart_follows_it(tmp_path):
    job = Job("single", [lb.Checkpoints(tmp_path / "run", every_n_steps=2)])
    with job.loop as loop:
        job.train(1)
        loop.save(tmp_path / "mine")
        for until in (9, 3):
            loop.load(tmp_path / "mine")
            assert loop.global_step == 1
            job.train(until)
    assert program("single", tmp_path / "run")[0] == 3


def test_a_handler_of_the_users_decides_what_follows_the_save(tmp_path):
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_steps(tmp_path)))
    try:
        program("single", tmp_path, 4, signal_at=0)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (seen, saved_steps(tmp_path)) == ([[1]], [1, 2, 4])
