"""The callback that writes down what a job trains on, and causes its faults. It knows no Ballast."""

import hashlib
import importlib
import json
import math
import os
import signal
import time
from pathlib import Path

import lightning
import pytorch_lightning
import torch
from torch.nn.modules.module import register_module_forward_hook

FAULTS = {
    "stops": {(1, 0): "preemption", (1, 2): "slow-step", (1, 5): "kill"},
    "nan": {(1, 2): "nan"},
    "lasting-nan": {(1, 2): "nan"},
}
"""For each kind of run, the epoch and the batch of each fault."""
SECONDS_UNTIL_A_SAVE, SECONDS_OF_A_WRITE = 6, 3
"""The slow step makes a periodic save due under the default settings, and the kill waits for its write."""

trained_modules = []
"""It lies outside the observer, which a project may copy or pickle."""


def fingerprint(value):
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def weights_of(module):
    tensors = [each for each in module.state_dict().values() if isinstance(each, torch.Tensor)]
    has_nan = any(each.isnan().any() for each in tensors)
    return {"fingerprint": fingerprint([fingerprint(each) for each in tensors]), "has_nan": has_nan}


def note(folder, rank, event, **fields):
    with (Path(folder) / f"events-{rank}.jsonl").open("a") as file:
        print(json.dumps({"event": event, **fields}), file=file)


class Observer(lightning.Callback, pytorch_lightning.Callback):
    def __init__(self, project: str, folder: str, kind: str):
        self.project, self.folder, self.kind = project, folder, kind

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        job = importlib.import_module(f"ci.projects.{self.project}.job")
        samples = [fingerprint(each) for each in job.samples(batch)]
        place = {"epoch": trainer.current_epoch, "batch": batch_idx, "step": trainer.global_step}
        note(self.folder, trainer.global_rank, "batch", **place, samples=samples)

        fault = FAULTS.get(self.kind, {}).get((trainer.current_epoch, batch_idx))
        mark = Path(self.folder) / f"had-{fault}"
        if fault and trainer.is_global_zero and (self.kind == "lasting-nan" or not mark.exists()):
            mark.touch()
            _cause(fault)

    def on_train_epoch_end(self, trainer, module):
        """Here the module has its live weights. From `on_train_end` on, it may have an average."""
        note(self.folder, trainer.global_rank, "epoch", **weights_of(module))

    def on_train_end(self, trainer, module):
        trained_modules.append(module)
        note(self.folder, trainer.global_rank, "end", step=trainer.global_step, **weights_of(module))


def _cause(fault):
    if fault == "preemption":
        signal.raise_signal(signal.SIGTERM)
    elif fault == "slow-step":
        time.sleep(SECONDS_UNTIL_A_SAVE)
    elif fault == "kill":
        time.sleep(SECONDS_OF_A_WRITE)
        os.killpg(0, signal.SIGKILL)
    else:
        _spoil_the_next_output()


def _spoil_the_next_output():
    """The NaN then goes through all of the project's own code: its layers, checks, loss and metrics."""

    def spoil(module, inputs, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            handle.remove()
            return output * math.nan
        return None

    handle = register_module_forward_hook(spoil)
