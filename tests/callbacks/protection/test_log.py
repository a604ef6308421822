"""A restarted run has one log, which is that of the undisturbed run."""

import csv
import os
import shutil
import signal
import sys
from collections import defaultdict

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric import loggers as fabric_loggers
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import lightning_ballast as lb
from lightning_ballast.core import journal
from lightning_ballast.files import write_whole
from lightning_ballast.locations import files_below, locate
from tests.callbacks.checkpoints.running import Crash, as_in_a_new_process, crash
from tests.callbacks.protection.jobs import Job, network, optimizer_and_scheduler, raising_at, start
from tests.support.programs import run_module
from tests.support.running import at, from_all_ranks, logged_messages, make_trainer, on_engines

LOGGERS = {
    "default": lambda _: True,
    "csv": CSVLogger,
    "tensorboard": TensorBoardLogger,
    "csv of a fixed version": lambda folder: CSVLogger(folder, version="fixed"),
    "tensorboard of a fixed version": lambda folder: TensorBoardLogger(folder, version=7, sub_dir="inner"),
}


def logged(folder):
    """Each metric's steps and values as the files hold them. All files must lie in one folder."""
    files = sorted([*folder.rglob("metrics.csv"), *folder.rglob("*tfevents*")], key=lambda file: file.stat().st_mtime)
    assert len({file.parent for file in files}) == 1
    curves = defaultdict(list)
    for file in files:
        if file.suffix == ".csv":
            for row in csv.DictReader(file.read_text().splitlines()):
                for name in row.keys() - {"step"}:
                    curves[name] += [(int(row["step"]), float(row[name]))] if row[name] else []
        else:
            for event in LegacyEventFileLoader(str(file)).Load():
                for value in event.summary.value:
                    curves[value.tag].append((event.step, value.simple_value))
    return {name: points for name, points in curves.items() if not name.startswith("_hparams_")}


def run(folder, kind, *others, fault=None, every=5, protected=None, **options):
    protected = protected or folder / "run"
    callbacks = [
        lb.Protection(protected),
        lb.Checkpoints(protected, every_n_steps=every),
        LearningRateMonitor(),
        *others,
    ]
    options = {"max_epochs": 2, "val_check_interval": 4, "default_root_dir": folder} | options
    return start(Job(fault, dropout=0.2, shuffle=True), callbacks, logger=LOGGERS[kind](folder / "own"), **options)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def further(*kinds):
    return [pytest.param(kind, marks=pytest.mark.exhaustive) for kind in kinds]


@pytest.mark.parametrize(
    "kind", ["default", "csv of a fixed version", *further("csv", "tensorboard", "tensorboard of a fixed version")]
)
def test_crashes_before_and_after_a_checkpoint_leave_no_trace(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_CHUNK_SIZE", 1000)
    run(tmp_path / "whole", kind)
    for step in (3, 9, 14):
        crash(run, tmp_path / "crashed", kind, fault=raising_at(step))
    trainer = run(tmp_path / "crashed", kind)
    curves = logged(tmp_path / "crashed")
    assert curves == logged(tmp_path / "whole")
    assert [step for step, _ in curves["loss_step"]] == list(range(24))
    assert list((tmp_path / "crashed" / "run" / journal.FOLDER).glob("*.jsonl"))
    place = {"default": "run/logs", "csv": "own/lightning_logs/version_0"}.get(kind)
    assert place is None or trainer.logger.log_dir == str(tmp_path / "crashed" / place)


@on_engines("ddp", "fsdp2", "zero3")
def test_it_holds_on_several_ranks(engine, tmp_path):
    crash(run, tmp_path, "csv", fault=raising_at(7), engine=engine, max_epochs=1)
    trainer = run(tmp_path, "csv", engine=engine, max_epochs=1)
    assert set(from_all_ranks(trainer.logger.version)) == {0}
    assert [step for step, _ in logged(tmp_path)["loss_step"]] == list(range(12))


@pytest.mark.parametrize("kind", ["csv", *further("default")])
@pytest.mark.parametrize(
    ("saving", "step"),
    [
        ({"every_n_train_steps": 4}, 10),
        ({"save_on_train_epoch_end": True}, 13),
        ({"save_on_train_epoch_end": False}, 10),
    ],
    ids=["batch", "epoch", "validation"],
)
def test_a_restart_from_the_users_own_saver_keeps_the_rows_that_came_after_its_save(kind, saving, step, tmp_path):
    def run_in(folder, fault=None):
        run(folder, kind, ModelCheckpoint(folder / "run", **saving), every=1000, fault=fault)

    run_in(tmp_path / "whole")
    crash(run_in, tmp_path / "crashed", raising_at(step))
    run_in(tmp_path / "crashed")
    assert logged(tmp_path / "crashed") == logged(tmp_path / "whole")


def test_a_preemption_stays_in_the_log(tmp_path):
    def preempt(job, _):
        if job.global_step == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(lb.Preempted):
        run(tmp_path, "csv", fault=preempt, max_epochs=1)
    run(tmp_path, "csv", max_epochs=1)
    assert logged(tmp_path)["incidents/preemption"] == [(6, 1)]
    assert [step for step, _ in logged(tmp_path)["loss_step"]] == list(range(12))


@pytest.mark.parametrize("kind", ["default", *further("csv")])
def test_a_validation_that_is_begun_again_is_logged_once(kind, tmp_path):
    def preempt(trainer, _):
        if trainer.global_step == 8:
            signal.raise_signal(signal.SIGTERM)

    run(tmp_path / "whole", kind)
    with pytest.raises(lb.Preempted):
        run(tmp_path / "stopped", kind, at("on_validation_batch_end", preempt))
    run(tmp_path / "stopped", kind)
    assert logged(tmp_path / "stopped") == logged(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["default", *further("csv")])
def test_a_machine_that_lacks_the_log_gets_it_from_the_store(kind, tmp_path):
    url = f"memory://{tmp_path.name}"
    run(tmp_path / "whole", kind)
    crash(run, tmp_path / "machine", kind, fault=raising_at(14), protected=url)
    shutil.rmtree(tmp_path / "machine")
    run(tmp_path / "machine", kind, protected=url)
    assert logged(tmp_path / "machine") == logged(tmp_path / "whole")


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_log_in_a_store_is_cut_back_too(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(LOGGERS, "in a store", lambda _: kind(f"memory://{tmp_path.name}"))
    monkeypatch.chdir(tmp_path)
    crash(run, tmp_path, "in a store", fault=raising_at(8), max_epochs=1)
    run(tmp_path, "in a store", max_epochs=1)
    for name, file in files_below(locate(f"memory://{tmp_path.name}")):
        write_whole(tmp_path / "copy" / name, file.read_bytes())
    assert [step for step, _ in logged(tmp_path / "copy")["loss_step"]] == list(range(12))


@pytest.mark.parametrize("kind", ["CSVLogger", "TensorBoardLogger"])
def test_fabrics_loggers_go_on_too(kind, tmp_path):
    def train(crash_at=None):
        fabric = Fabric(accelerator="cpu", loggers=getattr(fabric_loggers, kind)(tmp_path / "own"))
        model, optimizer = fabric.setup(net := network(), optimizer_and_scheduler(net)[0])
        callbacks = [lb.Protection(tmp_path / "run"), lb.Checkpoints(tmp_path / "run", every_n_steps=5)]
        try:
            with lb.Loop(model, optimizer, callbacks, fabric=fabric) as loop:
                for _, x in loop.batches(Job().train_dataloader(), epochs=1):
                    if loop.global_step == crash_at:
                        raise Crash
                    with loop.step():
                        loop.backward(loss := model(x).square().mean())
                    fabric.log("loss", loss, step=loop.global_step)
        finally:
            fabric.logger.finalize("success")

    crash(train, 8)
    train()
    assert [step for step, _ in logged(tmp_path)["loss"]] == list(range(1, 13))


def test_images_stay_and_other_runs_files_are_left_alone(tmp_path):
    def draw(trainer, _):
        trainer.logger.experiment.add_image("picture", torch.zeros(1, 2, 2), trainer.global_step)

    kind = "tensorboard of a fixed version"
    (other := LOGGERS[kind](tmp_path / "own")).log_metrics({"other": 1}, 100)
    other.finalize("success")
    crash(run, tmp_path, kind, at("on_train_batch_end", draw), fault=raising_at(8))
    run(tmp_path, kind, at("on_train_batch_end", draw))
    assert [step for step, _ in logged(tmp_path)["picture"]] == list(range(1, 25))
    assert logged(tmp_path)["other"] == [(100, 1)]
    (aside,) = tmp_path.rglob("before-restart/*")
    events = LegacyEventFileLoader(str(aside)).Load()
    assert [event.step for event in events for value in event.summary.value if value.tag == "picture"] == [6, 7, 8]


def test_what_comes_before_and_after_fit_stays_when_the_run_is_extended(tmp_path):
    trainer = make_trainer("single", [lb.Protection(tmp_path / "run")], logger=CSVLogger(tmp_path / "own"))
    trainer.validate(job := Job(), verbose=False)
    trainer.fit(job)
    trainer.test(job, verbose=False)
    before = logged(tmp_path)
    run(tmp_path, "csv")
    after = logged(tmp_path)
    assert [step for step, _ in before["score_epoch"]] == [0, 11]
    assert all(after[name][: len(points)] == points for name, points in before.items())
    assert ([step for step, _ in after["loss_step"]], len(after["result"])) == (list(range(24)), 1)


@pytest.mark.parametrize("kind", ["default", "csv"])
def test_a_validation_before_fit_does_not_cost_a_saver_its_best_checkpoints(kind, tmp_path):
    def train(fault=None):
        as_in_a_new_process()
        saver = ModelCheckpoint(monitor="step", mode="min", every_n_train_steps=2)
        callbacks = [lb.Protection(tmp_path / "run"), lb.Checkpoints(tmp_path / "run", every_n_steps=5), saver]
        options = {"logger": LOGGERS[kind](tmp_path / "own"), "default_root_dir": tmp_path}
        trainer = make_trainer("single", callbacks, enable_checkpointing=True, **options)
        trainer.validate(job := Job(fault), verbose=False)
        trainer.fit(job)
        return saver.best_model_path

    crash(train, raising_at(7))
    assert train().endswith("step=2.ckpt")
    assert len(list(tmp_path.rglob("epoch=*.ckpt"))) == 1


def test_a_log_that_cannot_be_kept_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_CHUNK_SIZE", 100)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / journal.FOLDER).touch()
    with logged_messages() as messages:
        crash(run, tmp_path, "csv", fault=raising_at(14))
    run(tmp_path, "csv")
    assert sum("Cannot keep the journal" in each for each in messages) == 1
    assert [step for step, _ in logged(tmp_path)["loss_step"]] == list(range(24))


class CrashingOnce(Job):
    def __init__(self, step: int = -1):
        super().__init__(raising_at(step))


def test_lightning_cli_starts_again_over_its_own_config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.chdir(tmp_path)
    arguments = ["fit", "--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.log_every_n_steps=1"]
    arguments += ["--trainer.callbacks+=lightning_ballast.Protection", "--trainer.callbacks.folder=run"]
    with pytest.raises(Crash):
        LightningCLI(CrashingOnce, args=[*arguments, "--model.step=3"])
    as_in_a_new_process()
    LightningCLI(CrashingOnce, args=arguments)
    assert [step for step, _ in logged(tmp_path)["loss_step"]] == list(range(12))
    assert ((tmp_path / "run/logs/config.yaml").exists(), list(tmp_path.iterdir())) == (True, [tmp_path / "run"])


@pytest.mark.slow(lane="alone")
def test_a_kill_loses_and_doubles_no_step(tmp_path):
    assert run_module("tests.callbacks.protection.jobs", tmp_path, "kill", 10)[0] == -signal.SIGKILL
    assert run_module("tests.callbacks.protection.jobs", tmp_path, "none", -1)[0] == 0
    assert [step for step, _ in logged(tmp_path)["loss_step"]] == list(range(12))
