"""Every callback and rule can be built from YAML, by LightningCLI and by Hydra."""

import dataclasses
import inspect
import os
import pickle
import sys

import lightning.pytorch as pl
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import lightning_ballast as lb
from tests.support import ROOT
from tests.support.project import QUIET, ProjectModule

CONFIG = ROOT / "docs" / "examples" / "callbacks.yaml"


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
    assert (built[lb.GlobalBatch].size, built[lb.GlobalBatch].weight) == (1000, lb.rules.LabelCount(shift=1))
    assert built[lb.SpikeRollback].outliers.sigmas == 8
    assert built[lb.InputNormalizer].transform({"pos": torch.tensor(8.0), "x": torch.tensor([3.0, 2.0])})[
        "x"
    ].tolist() == [1, 0]


RULES = [rule for rule in vars(lb.rules).values() if dataclasses.is_dataclass(rule)]
TESTED_APART = (lb.rules.ThawGradually, lb.rules.ThawOnPlateau, lb.rules.PerTensorNorm, lb.rules.LabelCount)
RULES = [rule for rule in RULES if rule not in TESTED_APART]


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


@pytest.mark.parametrize("build", [from_lightning_cli, from_hydra])
def test_labels_of_ones_own_from_a_config(build, tmp_path, monkeypatch):
    config = """
    trainer:
      callbacks:
        - class_path: lightning_ballast.GlobalBatch
          init_args:
            size: 64
            weight: {class_path: lightning_ballast.rules.LabelCount, init_args: {field: 1, ignore_index: 255}}
    """
    assert build(inspect.cleandoc(config), tmp_path, monkeypatch)[0].weight == lb.rules.LabelCount(1, 255)


@pytest.mark.parametrize("build", [from_lightning_cli, from_hydra])
def test_fine_tuning_from_a_config(build, tmp_path, monkeypatch):
    freezer, clip = build((CONFIG.parent / "fine_tuning.yaml").read_text(), tmp_path, monkeypatch)[:2]
    assert freezer.thawing == lb.rules.ThawOnPlateau(["blocks.*", ["stem", "norm"]], "val_loss", 2, 1e-3)
    assert (freezer.unit, freezer.manual, freezer.warmup_steps) == ("fraction", ("adapter",), 100)
    assert freezer.schedule == lb.LayerFreezer({"embed": 0.5}, unit="fraction").schedule
    assert clip.rule == (lb.rules.PerTensorNorm(warmup_steps=200), lb.rules.FixedNorm(10), None)
    config = """
    trainer:
      callbacks:
        - class_path: lightning_ballast.LayerFreezer
          init_args:
            thawing: {class_path: lightning_ballast.rules.ThawGradually, init_args: {parts: blocks.*, every: 1e3}}
        - class_path: lightning_ballast.GradientClip
          init_args: {max_norm: per_tensor}
    """
    freezer, clip = build(inspect.cleandoc(config), tmp_path, monkeypatch)[:2]
    assert (freezer.thawing, clip.rule) == (lb.rules.ThawGradually("blocks.*", 1000), lb.rules.PerTensorNorm())
