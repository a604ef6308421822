"""A job whose parts take known times, under either host, and which fails on cue."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import LightningModule

import lightning_ballast as lb
from lightning_ballast.callbacks.checkpoints import recorder
from lightning_ballast.core import Run
from tests.support.running import fit

DATA, STEP, COMPILE, VALIDATION, SAVE, LOAD = 1.0, 10.0, 70.0, 20.0, 3.0, 7.0


class Clock:
    """It moves only when the job says so. `wall` is what an outsider would read."""

    def __init__(self):
        self.running = self.wall = 0.0
        self.skew = 0.0

    def spend(self, seconds):
        self.running, self.wall = self.running + seconds, self.wall + seconds

    @contextmanager
    def in_a_new_process(self, start_up=0.0):
        self.spend(start_up)
        times = mock.Mock(monotonic=lambda: self.wall, time=lambda: 1e9 + self.wall + self.skew)
        times.perf_counter = lambda: 0.0
        with (
            mock.patch.object(Run, "clock", mock.Mock(now=lambda: self.running)),
            mock.patch.multiple(recorder, time=times, modified=lambda _: 1e9 + self.wall, _last_job={"pid": 0}),
            mock.patch.object(recorder.processes, "seconds_since_the_launch", lambda: start_up),
        ):
            yield


class Job(LightningModule):
    """`faults` has, for some steps, a function that the forward calls. It may return a factor for the loss."""

    def __init__(self, spend=lambda seconds: None, faults=None):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(3))
        self.spend, self.faults, self.has_compiled = spend, faults or {}, False

    def forward(self, step):
        if not self.training:
            return self.spend(VALIDATION)
        self.spend(STEP + COMPILE * (not self.has_compiled))
        self.has_compiled = True
        return self.w.square().sum() * (self.faults.get(step, lambda: None)() or 1)

    def training_step(self, batch, batch_idx):
        return self(self.global_step)

    def validation_step(self, batch, batch_idx):
        self(None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def train_dataloader(self):
        return _Batches(self.spend)

    def val_dataloader(self):
        return range(1)

    def on_save_checkpoint(self, checkpoint):
        self.spend(SAVE)

    def on_load_checkpoint(self, checkpoint):
        self.spend(LOAD)


class _Batches:
    def __init__(self, spend):
        self._spend = spend

    def __len__(self):
        return 1000

    def __iter__(self):
        for _ in range(len(self)):
            self._spend(DATA)
            yield 0


class _State:
    def __init__(self, job):
        self._job = job

    def state_dict(self):
        self._job.spend(SAVE)
        return {}

    def load_state_dict(self, _):
        self._job.spend(LOAD)


def train(host, folder, job, steps=20, *others, log_folder=None):
    """It saves and validates after each tenth step."""
    callbacks, logs = (
        [lb.Checkpoints(folder, every_n_steps=10), lb.NonFiniteGuard(), *others],
        str(log_folder or folder),
    )
    if host != "loop":
        fit(host, job, callbacks, max_steps=steps, max_epochs=-1, val_check_interval=10, default_root_dir=logs)
        return
    options = {"state": {"own": _State(job)}, "log_folder": logs, "max_steps": steps}
    with lb.Loop(job, job.configure_optimizers(), callbacks, **options) as loop:
        for _ in loop.batches(job.spend(DATA) for _ in range(loop.global_step, steps)):
            with loop.step():
                loop.backward(job(loop.global_step))
            if loop.global_step % 10 == 0:
                job.eval()(None)
                job.train()


def _main(host, folder, fault, step):
    def fail():
        while not list(Path(folder).glob("*step=10.ckpt")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else time.sleep(1000)

    print(time.time(), file=sys.stderr)
    others = [lb.Watchdog(timeout=2)] if fault == "hang" else []
    train(host, folder, Job(faults={int(step): fail}), 20, *others)
    print(time.time(), file=sys.stderr)


if __name__ == "__main__":
    _main(*sys.argv[1:])
