"""On a system with Windows' few signals and no fork, each feature works or is refused by name."""

import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import lightning_ballast as lb
from lightning_ballast.testing import Workers
from tests.support import programs
from tests.support.everything import ShuffledNet, every_callback
from tests.support.running import assert_same, at, fit, full_weights
from tests.support.signalling import signalling


class WithoutWorkers(ShuffledNet):
    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset, 2, shuffle=True)


def train(folder, *more, start=None):
    callbacks = every_callback(freeze=[3, 6], rollback={}, posthoc={"folder": folder / "posthoc", "snapshot_every": 3})
    callbacks += [lb.ExactResume(0), lb.Watchdog(), lb.Preemption(folder, time_limit=600), *more]
    return full_weights(fit("single", WithoutWorkers(4), callbacks, ckpt_path=start, default_root_dir=folder))


def use_everything(folder):
    package = Path(lb.__file__).parent
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        if "deepspeed" not in parts:
            import_module(".".join(parts).removesuffix(".__init__"))
    with pytest.raises(lb.Preempted) as stop:
        train(folder / "stopped", signalling("on_after_backward", 4))
    assert_same(train(folder / "stopped", start=stop.value.checkpoint), train(folder / "whole"), 0)
    with pytest.raises(lb.ConfigurationError, match="'SIGUSR2', which is no signal on this system"):
        lb.Preemption(folder, signals=["SIGUSR2"])
    with Workers(1) as workers:
        assert workers.run(sum, [1, 2]) == [3]
    hanging = at("on_before_backward", lambda *_: time.sleep(1000))
    fit("single", WithoutWorkers(4), [lb.Watchdog(timeout=1), hanging], default_root_dir=folder / "hung")


@pytest.mark.slow
def test_without_unixs_signals_and_fork(tmp_path):
    script = (
        f"import tests.support.windows; import {__name__} as test; test.use_everything(test.Path({str(tmp_path)!r}))"
    )
    options = {"capture_output": True, "text": True, "timeout": 180, "start_new_session": True}
    job = subprocess.run([sys.executable, "-c", script], env=programs.environment(), check=False, **options)
    assert job.returncode == 76, job.stderr[-4000:]
    assert "the run hangs" in Path(tmp_path, "hung", "ballast_incidents.jsonl").read_text()
