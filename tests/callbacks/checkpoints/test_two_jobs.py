"""Two live jobs in one folder are refused, and the restart of a dead one never is."""

import json
import random
import time
from contextlib import nullcontext
from dataclasses import asdict, replace

import pytest

import lightning_ballast as lb
from lightning_ballast.core import heartbeat
from lightning_ballast.core.heartbeat import Beat, Heartbeat
from lightning_ballast.locations import locate
from tests.callbacks.checkpoints.running import quick_heartbeats, saved_steps
from tests.support import fuzzing
from tests.support.models import Ramp
from tests.support.running import at, fit, on_engines, rank

ELSEWHERE = Beat("another", "another-machine", 7, time=9e9)


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    bucket = request.getfixturevalue("bucket") if request.param == "bucket" else None
    with quick_heartbeats(0.05), nullcontext() if bucket is None else bucket.reachable():
        yield tmp_path if bucket is None else locate(bucket.url)


def leave(folder, beat):
    (folder / heartbeat.FILE).write_bytes(json.dumps(asdict(beat)).encode())


def test_a_live_job_keeps_its_folder_and_frees_it_when_it_ends(folder):
    with quick_heartbeats(0.1), (live := Heartbeat(folder)).beating():
        with pytest.raises(lb.ConfigurationError, match=r"Another job is using .*: process \d+ on"):
            fit("single", Ramp(), [lb.Checkpoints(str(folder))])
        live.check()
    with quick_heartbeats(1e6), (later := Heartbeat(folder)).beating():  # It does not wait at all.
        assert (later.previous.job, later.previous.has_ended) == (live.job, True)


@pytest.mark.parametrize(("last", "is_ending"), [(3, False), (100, True)])
def test_a_job_that_is_about_to_die_is_outwaited(last, is_ending, tmp_path, monkeypatch):
    beats = [replace(ELSEWHERE, time=float(min(number, last)), is_ending=is_ending) for number in range(9999)]
    reads = (json.dumps(asdict(beat)).encode() for beat in beats)
    leave(tmp_path, ELSEWHERE)
    monkeypatch.setattr(Heartbeat, "_read", lambda _: next(reads))
    with quick_heartbeats(1e-4), (restart := Heartbeat(tmp_path)).beating():
        assert restart.previous == beats[-1]


def test_a_beat_that_does_not_move_is_a_dead_jobs_whatever_its_clock_says(folder):
    leave(folder, ELSEWHERE)
    with (restart := Heartbeat(folder)).beating():
        assert restart.previous == ELSEWHERE


def test_a_file_system_that_lags_refuses_nothing(tmp_path, monkeypatch):
    leave(tmp_path, ELSEWHERE)
    old = (tmp_path / heartbeat.FILE).read_bytes()
    with quick_heartbeats(1e-4), (restart := Heartbeat(tmp_path)).beating():
        read, cached = Heartbeat._read, iter([old] * 200)  # A node that looks four times a beat waits for 50 beats.
        monkeypatch.setattr(restart, "_read", lambda: old)
        restart.check()
        monkeypatch.setattr(node := Heartbeat(tmp_path), "_read", lambda: next(cached, None) or read(node))
        assert node.shows(restart.job)


@on_engines("single", "ddp")
def test_a_job_whose_folder_was_taken_stops_before_it_writes_again(engine, tmp_path):
    def take(trainer, _):
        if (trainer.global_step, rank()) == (3, 0):
            leave(tmp_path, ELSEWHERE)

    callbacks = [lb.Checkpoints(tmp_path, every_n_steps=2), at("on_train_batch_start", take)]
    with quick_heartbeats(1e6), pytest.raises(lb.ConfigurationError, match="process 7 on 'another-machine'"):
        fit(engine, Ramp(9), callbacks)
    assert saved_steps(tmp_path) == [2]
    assert Beat.of((tmp_path / heartbeat.FILE).read_bytes()) == ELSEWHERE


def test_of_two_that_start_in_the_same_moment_one_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(Heartbeat, "_outwait_the_last_job", lambda _: None)
    with quick_heartbeats(), (first := Heartbeat(tmp_path)).beating(), (second := Heartbeat(tmp_path)).beating():
        while not (first.taken_by or second.taken_by):
            time.sleep(0.01)
    assert [first.taken_by, second.taken_by].count(None) == 1


def test_a_damaged_beat_blocks_no_restart(tmp_path):
    chance, whole = random.Random(0), json.dumps(asdict(ELSEWHERE)).encode()
    damaged = [b"", b"[" * 5000, b"null", whole + b"x" * 5000, *(fuzzing.mutated(whole, chance) for _ in range(500))]
    with fuzzing.bounded("The beats"):
        assert {Beat.of(data) is None for data in damaged} == {True, False}
    for data in damaged[:10]:
        (tmp_path / heartbeat.FILE).write_bytes(data)
        with quick_heartbeats(1e-5), (restart := Heartbeat(tmp_path)).beating():
            restart.check()
