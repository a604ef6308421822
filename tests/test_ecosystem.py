"""The habits of Lightning projects, each with all the callbacks on."""

import csv
import dataclasses
import importlib
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_ballast as lb
from tests.support.project import EXPECTED, QUIET, Project, ProjectModule, all_callbacks
from tests.support.releases import needs
from tests.support.running import assert_close, leftovers, on_engines

CONFIG = Path(__file__).parents[1] / "docs" / "examples" / "callbacks.yaml"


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


def test_ddp_spawn(tmp_path):
    script = Path(__file__).parent / "support" / "project.py"
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        [sys.executable, script, tmp_path], env=environment, timeout=120, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    assert_close(lb.load_averaged(tmp_path / "last.ckpt")["body.weight"].view(()), EXPECTED[0])


@needs("torch", "2.7", "`self.log` in a compiled LightningModule")
def test_a_compiled_module(tmp_path):
    model = ProjectModule()
    run(torch.compile(model, backend="aot_eager"), tmp_path)
    assert_close(model.validated, EXPECTED)


@pytest.mark.parametrize(
    "as_callback",
    [False, pytest.param(True, marks=needs("lightning", "2.5.3", "a whole run after `LearningRateFinder`"))],
)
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


def as_hydra(node):
    if isinstance(node, dict) and "class_path" in node:
        return {"_target_": node["class_path"], **as_hydra(node.get("init_args", {}))}
    if isinstance(node, dict):
        return {key: as_hydra(value) for key, value in node.items()}
    return list(map(as_hydra, node)) if isinstance(node, list) else node


def from_lightning_cli(config, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / "config.yaml").write_text(config)
    options = {"run": False, "save_config_callback": None, "trainer_defaults": QUIET}
    return LightningCLI(ProjectModule, args=["--config", str(tmp_path / "config.yaml")], **options).trainer.callbacks


def from_hydra(config, tmp_path, monkeypatch):
    return list(instantiate(as_hydra(OmegaConf.to_container(OmegaConf.create(config))["trainer"]))["callbacks"])


@pytest.mark.parametrize("build", [from_lightning_cli, from_hydra])
def test_every_callback_from_a_config(build, tmp_path, monkeypatch):
    built = {
        type(callback): callback
        for callback in pickle.loads(pickle.dumps(build(CONFIG.read_text(), tmp_path, monkeypatch)))
    }
    assert set(built) | {lb.StepCallback} == {
        kind for kind in vars(lb).values() if inspect.isclass(kind) and issubclass(kind, pl.Callback)
    }
    assert (built[lb.EMA].rule, built[lb.EMA].start_step, built[lb.EMA].exclude) == (
        lb.rules.HalfLife(1000),
        2000,
        ("head",),
    )
    assert built[lb.GradientClip].rule == lb.rules.ZScoreNorm(max_norm=10)
    assert built[lb.LayerFreezer].schedule == lb.LayerFreezer({"stem": 1000, "body": [[0, 9], [50_000, -1]]}).schedule
    assert (built[lb.SpikeRollback].max_loss, built[lb.SpikeRollback].snapshot_every) == (1000, 200)
    assert built[lb.SpikeRollback].outliers.sigmas == 8
    assert built[lb.InputNormalizer].transform({"pos": torch.tensor(8.0), "x": torch.tensor([3.0, 2.0])})[
        "x"
    ].tolist() == [1, 0]


RULES = [rule for rule in vars(lb.rules).values() if dataclasses.is_dataclass(rule)]


@pytest.mark.parametrize("build", [from_lightning_cli, from_hydra])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_from_a_config(rule, build, tmp_path, monkeypatch):
    owner, argument = ("GradientClip", "max_norm")
    if issubclass(rule, lb.rules.DecayRule | lb.rules.Outliers):
        owner, argument = ("SpikeRollback", "outliers") if rule is lb.rules.Outliers else ("EMA", "decay")
    first = dataclasses.fields(rule)[0].name
    config = f"""
    trainer:
      callbacks:
        - class_path: lightning_ballast.{owner}
          init_args:
            {argument}: {{class_path: lightning_ballast.rules.{rule.__name__}, init_args: {{{first}: 1e-1}}}}
    """
    callback = build(inspect.cleandoc(config), tmp_path, monkeypatch)[0]
    assert getattr(callback, "outliers" if owner == "SpikeRollback" else "rule") == rule(0.1)
