"""The time of a post-hoc rebuild, beside the least that safetensors needs to add up the same files."""

import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import lightning_ballast as lb

SNAPSHOTS = 30


def seconds(device, tensors):
    """Returns Ballast's time, and the peer's. The peer holds the whole model, and checks no checksum."""
    model = nn.ParameterList(torch.ones(16) for _ in range(tensors))
    with tempfile.TemporaryDirectory() as temporary:
        snapshots, checkpoint = Path(temporary, "posthoc"), Path(temporary, "last.ckpt")
        callbacks = [lb.PostHocEMA(snapshots, snapshot_every=1)]
        with lb.Loop(model, torch.optim.SGD(model.parameters()), callbacks, log_folder=temporary) as loop:
            for _ in range(SNAPSHOTS):
                with loop.step():
                    loop.backward(torch.cat(list(model)).sum())
            loop.save(checkpoint)
        return [
            min(_timed(job) for _ in range(2))
            for job in (lambda: lb.load_averaged(checkpoint, sigma_rel=0.075), lambda: _add_up(snapshots))
        ]


def _add_up(folder):
    totals = {}
    for file in folder.rglob("*.safetensors"):
        for name, values in safetensors.torch.load_file(file).items():
            if name not in totals:
                totals[name] = torch.zeros_like(values, dtype=torch.float64)
            totals[name].add_(values, alpha=0.5)


def _timed(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start
