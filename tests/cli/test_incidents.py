"""`ballast incidents` on the logs of real runs, and on files as a crash or an editor leaves them."""

import json
import os
import re
from contextlib import redirect_stdout
from xml.etree import ElementTree

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support.deep import Deep
from tests.support.running import fit

FORMAT_1 = """\
{"time": "2026-01-05T03:10:00+00:00", "step": 7, "kind": "skip", "count": 1, "message": "", "ranks": [1], "parameters": ["a.w"]}
{"time": "2026-01-05T03:11:00+00:00", "step": 8, "kind": "spike_skip", "count": 1, "message": "", "loss": 90.0, "grad_norm": 4.0}
{"time": "2026-01-05T03:12:00+00:00", "step": 9, "kind": "rollback", "count": 1, "message": "", "loss": "inf", "grad_norm": "nan", "restore_point": 4}
{"time": "2026-01-05T04:00:00+00:00", "step": 7, "kind": "skip", "count": 1, "message": "", "ranks": [1], "parameters": []}
"""  # noqa: E501


def report(capsys, *arguments):
    capsys.readouterr()
    code = main(["incidents", *map(str, arguments)])
    out, err = capsys.readouterr()
    return code, re.sub(" +", " ", out), err


def texts_of(picture):
    return [node.text for node in ElementTree.parse(picture).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture
def text_stays_text():
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        yield


@pytest.mark.parametrize("scheme", ["", "memory://"], ids=["folder", "url"])
def test_two_runs_with_one_bad_sample(scheme, tmp_path, capsys, text_stays_text):
    def run(epochs, **options):
        saving = ModelCheckpoint(tmp_path / "saved", "{epoch}", save_top_k=-1)
        callbacks = [lb.NonFiniteGuard(), lb.BlackBox(), lb.ExactResume(0), saving]
        options |= {"enable_checkpointing": True, "use_distributed_sampler": True, "max_epochs": epochs}
        place = {"default_root_dir": f"{scheme}{tmp_path}"} if scheme else {"logger": CSVLogger(tmp_path)}
        fit("single", Deep(10, bad_rows=[9], rows_a_batch=2), callbacks, **options, **place)

    run(2)
    run(3, ckpt_path=tmp_path / "saved" / "epoch=0.ckpt")
    code, out, err = report(capsys, f"{scheme}{tmp_path}", "--plot", tmp_path / "plot.svg")
    assert (code, err) == (0, "")
    assert len(re.findall(r"skip 1 input same", out)) == 4
    assert "-- restart at step 10, which repeats at least 9 steps" in out
    assert "4 incidents in 2 starts: 4 skip.\nSteps lost: at least 13." in out
    assert "The same sample: 9 (4 times)" in out
    assert "The same module: input (4 times)." in out
    assert texts_of(tmp_path / "plot.svg").count("gradient norm") == 2


def test_the_curve_has_the_steps_before_and_after(tmp_path):
    fit("single", model := Deep(80, {40: "loss"}), [lb.NonFiniteGuard()], default_root_dir=tmp_path)
    lines = (tmp_path / "ballast_curves.jsonl").read_text().splitlines()
    losses = {step: float(loss) for line in lines for step, _, loss, _ in json.loads(line)["points"]}
    assert [losses[step] for step in range(10, 71)] == pytest.approx(model.losses[10:71], nan_ok=True)


def test_a_healthy_run_writes_nothing(tmp_path):
    fit("single", Deep(), [lb.NonFiniteGuard(), lb.BlackBox()], default_root_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("saved", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n\r\n")], ids=["clean", "edited"])
def test_a_file_of_the_first_release(saved, tmp_path, capsys):
    (path := tmp_path / "ballast_incidents.jsonl").write_bytes(saved.encode())
    code, out, err = report(capsys, path, "--plot", tmp_path / "plot.png")
    assert (code, err, (tmp_path / "plot.png").read_bytes()[1:4]) == (0, "", b"PNG")
    assert out.splitlines()[:-1] == [
        "time (UTC) step kind lost ranks",
        "2026-01-05 03:10:00 7 skip 1 1",
        "2026-01-05 03:11:00 8 spike_skip 1",
        "2026-01-05 03:12:00 9 rollback 4",
        "-- restart",
        "2026-01-05 04:00:00 7 skip 1 1",
        "",
        "4 incidents in 2 starts: 2 skip, 1 spike_skip, 1 rollback.",
        "Steps lost: at least 7.",
        "The same rank: 1 (2 times).",
    ]


@pytest.mark.parametrize(
    ("contents", "code", "message"),
    [
        (None, 1, "There is no ballast_incidents.jsonl in .*Either the run has had no incident"),
        ("", 1, "There is no incident to show.*jsonl is empty"),
        (FORMAT_1[:50], 1, "There is no incident to show.*line 1 is cut short"),
        (FORMAT_1[:-20], 0, "line 4 is cut short"),
        (f'[1]\n{{"step": "x"}}\n\0\0\n{FORMAT_1}', 0, "line 1, 2, 3 is cut short or is not Ballast's"),
    ],
    ids=["missing", "empty", "only-a-half", "last-half", "foreign"],
)
def test_a_file_that_is_not_whole(contents, code, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "ballast_incidents.jsonl").write_text(contents)
    status, out, err = report(capsys, tmp_path)
    assert (status, "rollback" in out) == (code, code == 0)
    assert re.search(message, err)


def test_a_protected_run_with_no_incident_is_no_failure(tmp_path, capsys):
    fit("single", BoringModel(), [lb.Protection(tmp_path)], max_steps=2)
    assert report(capsys, tmp_path) == (0, "No incident is on record.\n", "")


def test_a_restart_that_has_lost_no_step(tmp_path, capsys):
    stop = {"time": "2026-01-05T03:10:00+00:00", "kind": "preemption"}
    lines = [stop | {"step": step + 5, "run_start": {"time": f"2026-01-0{step}", "step": step}} for step in (1, 6)]
    (tmp_path / "ballast_incidents.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "2 incidents in 2 starts: 2 preemption.\nNo lost step is on record." in report(capsys, tmp_path)[1]


def test_wrong_paths(tmp_path, capsys):
    assert "does not exist" in report(capsys, tmp_path / "typo")[2]
    assert "in a folder that exists" in report(capsys, tmp_path, "--plot", tmp_path / "typo" / "plot.png")[2]


def test_names_stay_plain_text(tmp_path, capsys, text_stays_text):
    line = json.loads(FORMAT_1.splitlines()[0]) | {"module": "$\\bad{$ <b>层\x1b[2J\nx"}
    (tmp_path / "ballast_incidents.jsonl").write_text(json.dumps(line))
    code, out, _ = report(capsys, tmp_path, "--plot", tmp_path / "plot.svg")
    shown = r"$\bad{$ <b>层\x1b[2J\nx"
    assert (code, shown in out, "\x1b" in out) == (0, True, False)
    assert any(shown in text for text in texts_of(tmp_path / "plot.svg"))


def test_of_a_gathered_loss_the_rank_where_it_began_is_shown(tmp_path, capsys):
    start = {"time": "2026-01-05T03:00:00+00:00", "step": 0, "world_size": 2}
    line = json.loads(FORMAT_1.splitlines()[0]) | {"ranks": [0, 1], "rank": 1, "stage": "forward", "run_start": start}
    (tmp_path / "ballast_incidents.jsonl").write_text("\n".join(json.dumps(line | {"step": each}) for each in (7, 9)))
    assert "The same rank: 1 (2 times)." in report(capsys, tmp_path)[1]


def test_a_reader_that_leaves_early_does_not_stop_the_plot(tmp_path):
    (tmp_path / "ballast_incidents.jsonl").write_text(FORMAT_1)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, redirect_stdout(pipe):
        assert main(["incidents", str(tmp_path), "--plot", str(tmp_path / "plot.svg")]) == 0
    assert (tmp_path / "plot.svg").exists()
