"""`ballast report` on the records of real runs, and on files as a crash leaves them."""

import json
import math
import os
import random
import re
import shutil
import signal
from contextlib import nullcontext
from dataclasses import asdict, replace
from time import sleep
from time import time as now
from unittest import mock

import pytest

import lightning_ballast as lb
from lightning_ballast.callbacks.checkpoints import recorder
from lightning_ballast.cli import main
from lightning_ballast.core import attempts
from lightning_ballast.core.attempts import Attempt
from lightning_ballast.locations import locate
from tests.callbacks.checkpoints.running import Crash, crash, crashing, quick_heartbeats
from tests.checkpoint.conftest import bucket, endpoint  # noqa: F401
from tests.cli.test_incidents import text_stays_text, texts_of  # noqa: F401
from tests.support import fuzzing
from tests.support.models import Ramp
from tests.support.programs import run_module
from tests.support.running import at, fit, incidents, logged_messages, on_engines, rank
from tests.support.timed_job import COMPILE, DATA, LOAD, SAVE, STEP, VALIDATION, Clock, Job, train

HOSTS = ("single", "loop")


def command(capsys, *arguments):
    capsys.readouterr()
    code = main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    return code, re.sub(" +", " ", out), err


def report(capsys, folder):
    code, out, err = command(capsys, "report", folder, "--json")
    assert (code, err) == (0, "")
    return json.loads(out)


def recorded(folder):
    return list(attempts.read_attempts(locate(folder)).values())


def raising(error):
    def fault():
        raise error

    return fault


def leave(folder, number, **fields):
    """Writes an attempt that has begun at 100 times its number, and has taken ten steps of 5 s."""
    first = 5 * (number - 1)
    usual = Attempt(f"{number:032x}", number, 100.0 * number, 0.0, 1, 60.0, first_step=first, step=first + 10)
    usual = replace(usual, seconds={"start-up": 10.0, "first step": 5.0, "steps": 45.0}, activity="forward")
    (file := attempts.file_of(folder, number, usual.job)).parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(asdict(usual) | {"is_exact": True} | fields))
    return file


@pytest.mark.parametrize("skew", [0, 3600], ids=["one-clock", "a-node-an-hour-ahead"])
@pytest.mark.parametrize("host", HOSTS)
def test_each_second_is_in_its_part(host, skew, tmp_path, capsys):
    clock, spent = Clock(), []

    def spend(seconds):
        spent.append(seconds)
        clock.spend(seconds)

    def suspend():
        clock.wall += 500

    with clock.in_a_new_process(start_up=30), pytest.raises(Crash):
        train(host, tmp_path, Job(spend, {3: lambda: math.nan, 5: suspend, 17: raising(Crash("no luck"))}))
    clock.wall, clock.skew = clock.wall + 200, skew
    with clock.in_a_new_process(start_up=40):
        train(host, tmp_path, Job(spend))
    found = report(capsys, tmp_path)
    assert found["wall_seconds"] == pytest.approx(clock.wall) == sum(found["seconds"].values())
    # A first step's fetch is not told from the rest of it, which moves a little between two pairs of parts.
    assert found["seconds"] == pytest.approx(
        {
            "useful": 19 * STEP,
            "data": 19 * DATA,
            "validation": spent.count(VALIDATION) * VALIDATION,  # Lightning 2.4 has one more.
            "saves": 2 * SAVE,
            "start_up": 30 + 40 + 2 * COMPILE,
            "loads": LOAD,
            "redone": 8 * (STEP + DATA),
            "rolled_back": STEP + DATA,
            "hangs": 0,
            "not_running": 500 + 200,
            "other": 0,
        },
        abs=2 * DATA,
    )
    assert (found["state"], found["steps"]) == ("finished", {"useful": 19, "redone": 7, "rolled_back": 1})
    (restart,) = found["restarts"]
    assert [restart[key] for key in ("cause", "step", "steps_lost", "ranks")] == ["exception", 17, 7, [0]]
    assert found["incidents"] == {"skip": 1, "exception": 1}
    assert found["advice"].startswith("The job is down 5")
    printed = command(capsys, "report", tmp_path)[1]
    assert re.search(r"1 \S+ \S+ exception 17 7 .* rank 0: .*Crash: no luck", printed)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["single", pytest.param("loop", marks=pytest.mark.exhaustive)])
def test_a_kill_between_two_beats_costs_the_steps_that_it_has(host, tmp_path, capsys):
    launched = now()
    code, said = run_module("tests.support.timed_job", host, tmp_path, "kill", 17)
    assert code == -signal.SIGKILL
    stopped = report(capsys, tmp_path)
    assert (stopped["state"], stopped["last_stop"]["cause"], stopped["step"]) == ("stopped", "kill", 17)
    assert re.search(r" 17 crash", command(capsys, "incidents", tmp_path)[1])
    code, more = run_module("tests.support.timed_job", host, tmp_path, "none", -1)
    outside, inside = now() - launched, [float(each) for each in re.findall(r"^\d+\.\d+$", said + more, re.M)]
    found = report(capsys, tmp_path)
    assert (code, [(each["cause"], each["steps_lost"]) for each in found["restarts"]]) == (0, [("kill", 7)])
    assert inside[-2] - inside[0] < sum(found["seconds"].values()) < outside + 0.05  # Linux counts in ticks of 0.01 s.
    assert [(each["kind"], each["step"]) for each in incidents(tmp_path)] == [("crash", 17)]
    assert [each.crashed_step for each in recorded(tmp_path)] == [17, None]
    printed = command(capsys, "incidents", tmp_path)[1]
    assert "-- restart at step 10, which repeats 7 steps\n\n1 incident in 2 starts: 1 crash.\nSteps lost: 7." in printed


@pytest.mark.slow
def test_a_hang_is_timed_from_its_last_progress(tmp_path, capsys):
    assert run_module("tests.support.timed_job", "single", tmp_path, "hang", 12)[0] == lb.Watchdog.EXIT_CODE
    found = report(capsys, tmp_path)
    assert (found["last_stop"]["cause"], found["last_stop"]["step"], found["incidents"]) == ("hang", 12, {"hang": 1})
    assert 2 <= found["seconds"]["hangs"] < found["wall_seconds"]


@pytest.mark.parametrize(
    ("noted", "shown"), [("data", "step"), ("validation data", "validation"), ("saving", "saving")]
)
def test_a_kill_is_placed_no_closer_than_the_record_knows(noted, shown, tmp_path, capsys):
    leave(tmp_path, 1, activity=noted)
    assert report(capsys, tmp_path)["last_stop"]["activity"] == shown


@pytest.mark.parametrize(("step", "said"), [(7, "No rank, sample or module recurs."), (8, "sample: 42 (2 times).")])
def test_a_bad_step_that_a_restart_takes_again_is_no_recurrence(step, said, tmp_path, capsys):
    lines = []
    for number, each in ((1, 7), (2, step)):
        leave(tmp_path, number)
        line = {"time": "1970-01-01T00:02:40+00:00", "step": each, "kind": "skip", "samples": [42]}
        lines.append(json.dumps(line | {"run_start": {"job": f"{number:032x}"}}))
    (tmp_path / "ballast_incidents.jsonl").write_text("\n".join(lines))
    assert said in command(capsys, "incidents", tmp_path)[1]


def test_a_rank_that_the_watchdog_has_found_dead_is_a_kill_in_both_commands(tmp_path, capsys):
    ending = attempts.Ending("kill", 10, "backward", [1], "Rank 1 is dead.", 60.0)
    attempts.ending_of(leave(tmp_path, 1)).write_text(json.dumps(asdict(ending)))
    line = {"time": "1970-01-01T00:02:40+00:00", "step": 10, "kind": "hang", "cause": "dead", "ranks": [1]}
    (tmp_path / "ballast_incidents.jsonl").write_text(json.dumps(line | {"run_start": {"job": f"{1:032x}"}}))
    found = report(capsys, tmp_path)
    assert (found["last_stop"]["cause"], found["incidents"]) == ("kill", {"crash": 1})
    assert " 10 crash 1\n" in command(capsys, "incidents", tmp_path)[1]


@on_engines("ddp", "fsdp2", "zero2")
def test_an_exception_is_one_incident_with_its_rank(engine, tmp_path):
    def fail(trainer, _):  # Rank 0 meets no collective after it, and raises only once rank 1 has spoken.
        if trainer.global_step == 3:
            while rank() == 0 and not list(tmp_path.glob("*/*.end.json")):
                sleep(0.01)
            raise Crash(f"of rank {rank()}")

    callbacks = [lb.Checkpoints(tmp_path), at("on_train_batch_start", fail)]
    crash(fit, engine, Ramp(5), callbacks, default_root_dir=tmp_path)
    (incident,), (attempt,) = incidents(tmp_path), recorded(tmp_path)
    assert [incident[key] for key in ("kind", "step", "ranks", "error")] == ["exception", 3, [1], "Crash"]
    assert (attempt.cause, attempt.ranks, attempt.crashed_step) == ("exception", [1], 3)
    assert incident["message"].endswith("Crash: of rank 1")


def test_an_exception_in_a_validation_blames_no_step(tmp_path):
    crash(
        fit, "single", Ramp(2), [lb.Checkpoints(tmp_path), at("on_validation_batch_start", lambda *_: raising(Crash)())]
    )
    assert [(each.activity, each.crashed_step) for each in recorded(tmp_path)] == [("validation", None)]


def test_a_signal_and_a_second_fit_are_no_crashes(tmp_path, capsys):
    job = Job(faults={4: lambda: os.kill(os.getpid(), signal.SIGTERM)})
    with pytest.raises(SystemExit):
        train("single", tmp_path, job)
    train("single", tmp_path, Job(), 10)
    train("single", tmp_path, Job(), 12)
    found = report(capsys, tmp_path)
    assert [(each["cause"], each["steps_lost"]) for each in found["restarts"]] == [("preemption", 0)]
    assert (found["steps"]["useful"], found["seconds"]["not_running"] < 1) == (12, True)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_live_run_and_its_end(place, tmp_path, capsys, request):
    store, seen = request.getfixturevalue("bucket") if place == "bucket" else None, []
    folder = tmp_path if store is None else f"{store.url}/run"
    with quick_heartbeats(0.1), nullcontext() if store is None else store.reachable():
        faults = {3: lambda: math.nan, 12: lambda: seen.append(report(capsys, folder))}
        train("single", folder, Job(faults=faults))
        seen.append(report(capsys, folder))
    assert [(each["state"], each["step"], each["incidents"]) for each in seen] == [
        ("running", 12, {"skip": 1}),
        ("finished", 20, {"skip": 1}),
    ]


def test_in_a_store_the_steps_near_a_kill_are_written_one_by_one(tmp_path):
    folder, seen = locate(f"memory://{tmp_path}"), []
    file = leave(tmp_path, 1, step=2, is_exact=False)
    (folder / attempts.FOLDER / file.name).write_bytes(file.read_bytes())
    look = dict.fromkeys((1, 9), lambda: seen.append(recorded(folder)[-1].crashed_step))
    with quick_heartbeats(1e6):
        train("single", str(folder), Job(faults=look), log_folder=tmp_path)
    assert seen == [None, 9]
    assert incidents(tmp_path)[0]["message"] == "The job's last start was killed at step 2 or soon after."


def test_incidents_beside_the_logger_count_once_also_in_a_copy(tmp_path, capsys):
    train("single", tmp_path / "all/run", Job(faults={3: lambda: math.nan}), log_folder=tmp_path / "all/logs")
    shutil.copytree(tmp_path / "all", tmp_path / "copy")
    for folder in ("all/run", "all", "copy"):
        assert report(capsys, tmp_path / folder)["incidents"] == {"skip": 1}
    assert "holds 2 runs" in command(capsys, "report", tmp_path)[2]


def test_a_record_that_cannot_be_written_ends_no_run(tmp_path):
    (tmp_path / attempts.FOLDER).write_text("in the way")
    with logged_messages() as messages, quick_heartbeats():
        crash(fit, "single", Ramp(5), [lb.Checkpoints(tmp_path), crashing(4)], default_root_dir=tmp_path)
    assert sum("`ballast report` will lack" in each for each in messages) == 1
    assert [(each["kind"], each["step"]) for each in incidents(tmp_path)] == [("exception", 4)]


def test_a_slow_disk_is_spared_the_write_at_each_step(tmp_path):
    seen, ticks = [], iter(range(10**6))
    with mock.patch.object(recorder.time, "perf_counter", lambda: 1e3 * next(ticks)), quick_heartbeats(1e6):
        train("single", tmp_path, Job(faults={9: lambda: seen.extend(recorded(tmp_path))}), 10)
    assert [(each.step, each.crashed_step) for each in seen] == [(0, None)]


def test_an_exception_keeps_no_secret_and_its_words_stay_text(tmp_path, capsys, monkeypatch, text_stays_text):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    words = "\x1b[2J$\\bad{$ hf_0123456789 sftp://me:hunter2@host/a\nAuthorization: Bearer abcdefghij" + "x " * 10**6
    crash(train, "single", tmp_path, Job(faults={3: raising(Crash(words))}))
    line = {"time": "2026-01-05T03:10:00+00:00", "step": 1, "kind": "$\\bad{$\x1b", "run_start": {}}
    line["run_start"]["job"] = recorded(tmp_path)[0].job
    with (tmp_path / "ballast_incidents.jsonl").open("a") as file:
        file.write(json.dumps(line))
    code, out, _ = command(capsys, "report", tmp_path, "--plot", tmp_path / "plot.svg")
    assert (code, "\x1b" in out, r"\x1b[2J$\bad{$ ***" in out) == (0, False, True)
    assert r"$\bad{$\x1b (1)" in texts_of(tmp_path / "plot.svg")
    message = report(capsys, tmp_path)["last_stop"]["message"]
    assert "Crash: \x1b[2J$\\bad{$ *** sftp://me:***@host/a\nAuthorization: Bearer *** x" in message
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*.json*"))
    assert len(stored) < 20_000
    assert not re.search(b"hf_0123|hunter2|abcdefghij", stored)


def test_a_start_that_dies_early_and_one_that_goes_further_back(tmp_path, capsys):
    leave(tmp_path, 1)
    leave(tmp_path, 2, first_step=None, step=0, seconds={"start-up": 60.0}, activity="start-up")
    leave(tmp_path, 3, first_step=8, step=18, waiting=60.0, elapsed=120.0)
    leave(tmp_path, 4, first_step=2, step=12, began=430.0, cause="finished")
    found = report(capsys, tmp_path)
    assert [each["steps_lost"] for each in found["restarts"]] == [2, 0, 16]
    assert found["steps"] == {"useful": 12, "redone": 18, "rolled_back": 0}
    expected = {"useful": 60, "redone": 90, "hangs": 60, "start_up": 90, "not_running": 90}
    assert {part: seconds for part, seconds in found["seconds"].items() if seconds} == pytest.approx(expected)
    assert "Steps lost: 18." in command(capsys, "incidents", tmp_path)[1]


@pytest.mark.parametrize("kind", ["rollback", "replica_mismatch"])
def test_a_rollback_after_the_last_step_counts(kind, tmp_path, capsys):
    leave(tmp_path, 1, cause="preemption")
    line = {"time": "", "step": 10, "kind": kind, "restore_point": 6, "run_start": {"job": f"{1:032x}"}}
    (tmp_path / "ballast_incidents.jsonl").write_text(json.dumps(line))
    found = report(capsys, tmp_path)
    assert (found["steps"]["rolled_back"], found["seconds"]["rolled_back"]) == (4, 20)


def test_no_second_counts_twice_when_a_suspended_job_wakes_after_its_restart(tmp_path, capsys):
    leave(tmp_path, 1, elapsed=5000.0)
    leave(tmp_path, 2, cause="finished")
    found = report(capsys, tmp_path)
    assert found["wall_seconds"] == sum(found["seconds"].values()) == 160


def test_a_torn_line_leaves_the_other_and_a_damaged_file_is_named(tmp_path, capsys):
    train("single", tmp_path, Job())
    (file,) = (tmp_path / attempts.FOLDER).iterdir()
    first, second, _ = file.read_bytes().split(b"\n")
    for data in (first + b"\n" + second[:99], b"\0" * 99 + b"\n" + second):
        file.write_bytes(data)
        assert report(capsys, tmp_path)["steps"]["useful"] == 20
    leave(tmp_path, 2).write_text("{")
    code, _, err = command(capsys, "report", tmp_path)
    assert (code, bool(re.search(r"000002-\w+.jsonl is damaged", err))) == (0, True)


def test_no_damage_gives_a_traceback(tmp_path, capsys):
    chance, whole = random.Random(0), leave(tmp_path, 2, losses=[1.0, None], losses_span=1.0).read_bytes()
    odd = [None, -1, -1e30, 1e30, 10**400, math.nan, "", "\0", [], {"steps": -1}, {"": 1}, True]
    edited = [json.dumps(json.loads(whole) | {name: value}).encode() for name in json.loads(whole) for value in odd]
    file = leave(tmp_path, 2)
    leave(tmp_path, 1)
    for data in [*chance.sample(edited, 150), *(fuzzing.mutated(whole, chance) for _ in range(50))]:
        file.write_bytes(data)
        assert command(capsys, "report", tmp_path)[0] == 0, data


def test_the_curve_of_a_month_has_the_size_of_an_hours():
    curve = recorder.LossCurve()
    for step in range(30_000):
        curve.add(100.0 * step, 1 + step / 30_000)
    fields = curve.fields()
    assert 256 <= len(fields["losses"]) <= 512
    assert fields["losses"][100] == pytest.approx(1 + 100.5 * fields["losses_span"] / 3e6, abs=1e-3)


def test_a_folder_without_a_record(tmp_path, capsys):
    assert "There is no record of a run in" in (refusal := command(capsys, "report", tmp_path)[2])
    assert "Only `Checkpoints` keeps one" in refusal
    assert "does not exist" in command(capsys, "report", tmp_path / "typo")[2]
