"""The habits of Lightning projects, each with all the callbacks on."""

import csv
import importlib
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_ballast as lb
from tests.support.programs import run_module
from tests.support.project import EXPECTED, QUIET, Project, ProjectModule, all_callbacks
from tests.support.releases import needs
from tests.support.running import assert_close, leftovers, on_engines


def run(model, tmp_path, *more, package=pl, **options):
    trainer = package.Trainer(callbacks=[*all_callbacks(), *more], default_root_dir=tmp_path, **QUIET | options)
    trainer.fit(model)
    assert not leftovers(trainer)
    return trainer


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
@on_engines("single", "ddp")
def test_both_packages(engine, name, tmp_path):
    package = importlib.import_module(name)
    model = type("Model", (Project, package.LightningModule), {})()
    options = {"strategy": "ddp", "devices": 2} if engine == "ddp" else {}
    logger = importlib.import_module(f"{name}.loggers").CSVLogger(tmp_path, version=0)
    trainer = run(model, tmp_path, package=package, logger=logger, **options)
    assert_close(model.validated, EXPECTED)
    trainer.callbacks[0].copy_to()
    assert_close(model.body.weight.data.view(()), EXPECTED[0])
    assert (tmp_path / "lightning_logs" / "version_0" / "ballast_incidents.jsonl").exists()


@pytest.mark.slow
def test_ddp_spawn(tmp_path):
    code, errors = run_module("tests.support.project", tmp_path)
    assert code == 0, errors
    assert_close(lb.load_averaged(tmp_path / "last.ckpt")["body.weight"].view(()), EXPECTED[0])


@needs("torch", "2.7", "`self.log` in a compiled LightningModule")
def test_a_compiled_module(tmp_path):
    model = ProjectModule()
    run(torch.compile(model, backend="aot_eager"), tmp_path)
    assert_close(model.validated, EXPECTED)


@pytest.mark.parametrize("as_callback", [False, True])
def test_the_learning_rate_finder_leaves_the_run_as_it_would_be(as_callback, tmp_path):
    model = ProjectModule()
    finder = [LearningRateFinder(num_training_steps=2, update_attr=False)] * as_callback
    trainer = pl.Trainer(callbacks=[*all_callbacks(), *finder], default_root_dir=tmp_path, **QUIET)
    if not as_callback:
        assert len(Tuner(trainer).lr_find(model, num_training=2, update_attr=False).results["loss"]) == 2
    trainer.fit(model)
    assert_close(model.validated[-1:], EXPECTED)
    assert not leftovers(trainer)


def test_a_second_fit_goes_on_from_the_first(tmp_path):
    model = ProjectModule()
    trainer = run(model, tmp_path)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert model.validated[-1].item() == pytest.approx(7.00390625)
    assert trainer.callbacks[0].num_updates == 8


def test_fast_dev_run(tmp_path):
    model = ProjectModule()
    run(model, tmp_path, fast_dev_run=True)
    assert_close(model.validated, [torch.tensor(0.5)])


def test_early_stopping_watches_the_average(tmp_path):
    # The live weight passes 1.5 at the second step, and the average at the third.
    stopper = EarlyStopping("weight", mode="max", stopping_threshold=1.5, check_on_train_epoch_end=False)
    assert run(ProjectModule(), tmp_path, stopper, val_check_interval=1).global_step == 3


def test_the_csv_and_tensorboard_loggers(tmp_path):
    loggers = [TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")]
    run(ProjectModule(), tmp_path, logger=loggers, log_every_n_steps=1)
    events = EventAccumulator(loggers[0].log_dir).Reload()
    rows = list(csv.DictReader(Path(loggers[1].log_dir, "metrics.csv").read_text().splitlines()))
    for key, expected in {"max_grad_norm": [(step, 10) for step in range(4)], "incidents/skip": [(4, 1)]}.items():
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected
        assert [(int(row["step"]), float(row[key])) for row in rows if row[key]] == expected
    assert events.Scalars("time/step_ms")[0].value > 0
    assert len(Path(loggers[0].log_dir, "ballast_incidents.jsonl").read_text().splitlines()) == 2
