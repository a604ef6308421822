"""A long run with all the callbacks on, and faults now and then."""

import gc
from pathlib import Path

import torch

import lightning_ballast as lb
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.running import at, fit


def soak(engine, steps, period):
    """After each period: the live Python objects, the live tensors, and the resident MiB."""
    readings = []

    def measure(trainer, module):
        module.seen["validate"].clear()
        if trainer.global_step % period == 0:
            gc.collect()
            objects = gc.get_objects()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) / 256
            readings.append((len(objects), sum(issubclass(type(each), torch.Tensor) for each in objects), resident))

    faults = {start + at: fault for start in range(0, steps, period) for at, fault in ((7, NAN), (17, SPIKE))}
    callbacks = [
        lb.EMA(0.9),
        lb.GradientClip(),
        lb.LayerFreezer({"net.blocks.0": [[start + 2, start + 4] for start in range(0, steps, period)]}),
        lb.UnusedParameters(),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(1000, snapshot_every=5, confirm_steps=1, outliers=None),
        lb.StepTimer(10),
        lb.EmbeddingCache("net.blocks.1"),
    ]
    fit(engine, FaultyNet(steps, faults=faults), [*callbacks, at("on_train_batch_end", measure)], val_check_interval=10)
    return readings
