"""What a release has stored must open in every later one. Run this module to write a new format's fixtures."""

import os
from pathlib import Path

import pytest

import lightning_ballast as lb
from lightning_ballast.checkpoint.state import FORMAT_VERSION
from lightning_ballast.cli import main
from tests.callbacks.averaging.test_ema_teacher import HALF, Pupil
from tests.support import ROOT
from tests.support.faulty import NAN, SPIKE
from tests.support.models import filled
from tests.support.plugin import on_ranks, pytest_sessionfinish
from tests.support.running import assert_close, assert_same, fit, from_all_ranks, on_engines

FIXTURES = ROOT / "tests" / "fixtures"
VERSIONS = range(1, FORMAT_VERSION + 1)


def run(version, folder, steps, ckpt_path=None):
    callbacks = [
        lb.EMA(0.5),
        lb.PostHocEMA(folder / "posthoc", snapshot_every=2),
        lb.EMATeacher("body", decay=HALF),
        lb.GradientClip(lb.rules.AdaptiveNorm(window=4, initial=9)),
        lb.LayerFreezer(["teacher"]),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(100, snapshot_every=1, confirm_steps=0),
        lb.InputNormalizer({"x": 2, "y": {"mean": "fit"}}),
    ]
    model = Pupil(faults={1: NAN, 3: SPIKE})
    model.train_dataloader, model.val_dataloader = lambda: Batches(), lambda: []
    # Their states hold times and each process's random numbers, so they are loaded, but not compared.
    newer = [lb.ExactResume(0), lb.Watchdog()] if version >= 2 else []
    options = {"sharded_checkpoint": True, "max_steps": steps, "max_epochs": -1, "ckpt_path": ckpt_path}
    trainer = fit("fsdp2", model, [*callbacks, *newer], **options)
    return trainer, from_all_ranks([callback.state_dict() for callback in callbacks])[0]


class Batches:
    def __len__(self):
        return 8

    def __iter__(self):
        return iter([{"x": filled(2), "y": filled(1).cumsum(0)}] * 8)


def write(folder):
    trainer, _ = run(FORMAT_VERSION, folder, 5)
    trainer.callbacks[1].folder = Path("posthoc")  # and no path of the machine that wrote it
    trainer.save_checkpoint("sharded.ckpt")


@pytest.mark.parametrize("version", VERSIONS)
@on_engines("fsdp2")
def test_every_callbacks_state_resumes(engine, version, tmp_path):
    resumed = run(version, tmp_path / "resumed", 8, FIXTURES / f"format-{version}" / "sharded.ckpt")[1]
    whole = run(version, tmp_path / "whole", 8)[1]
    assert_same(resumed.pop(1)["averages"], whole.pop(1)["averages"], 1e-6)
    assert_same(resumed, whole, 1e-6)


@pytest.mark.parametrize("version", VERSIONS)
def test_it_is_read_without_a_trainer(version):
    path = FIXTURES / f"format-{version}" / "sharded.ckpt"
    assert_close(lb.load_averaged(path), dict.fromkeys(("body.w", "teacher.w"), filled(2.125)), 0)
    assert_close(lb.load_averaged(path, sigma_rel=0.05, snapshots=path.parent / "posthoc")["body.w"], filled(3), 1e-3)
    assert lb.load_normalizer(path)["y"].mean.tolist() == [3]
    assert main(["inspect", str(path), "--verify"]) == 0


if __name__ == "__main__":
    (target := FIXTURES / f"format-{FORMAT_VERSION}").mkdir()
    os.chdir(target)
    on_ranks(2, write, target)
    pytest_sessionfinish()
