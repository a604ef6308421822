"""A long run with all the callbacks on, and faults now and then."""

import gc
import time
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.everything import TaughtNet, every_callback
from tests.support.faulty import NAN, SPIKE
from tests.support.running import at, fit


class Memory(NamedTuple):
    objects: int
    tensors: int
    resident_mib: float


def memory_now():
    gc.collect()
    # With torch 2.16, FSDP2 adds such nodes to the tree of context variables, with or without callbacks.
    objects = [each for each in gc.get_objects() if not type(each).__name__.startswith("hamt_")]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) / 256
    return Memory(len(objects), sum(issubclass(type(each), torch.Tensor) for each in objects), resident)


def memory_at_rest():
    """gloo's threads let go of a collective's tensors only some time after it has returned. A leak stays."""
    readings = []
    for _ in range(5):
        time.sleep(0.02)
        readings.append(memory_now())
    return min(readings)


def soak(engine, steps, period, folder, optimizer="adamw"):
    """The memory after each period. A period has a freeze, a thaw, a NaN, a rollback and a post-hoc snapshot."""
    readings = []

    def measure(trainer, module):
        module.seen["validate"].clear()
        if trainer.global_step % period == 0:
            readings.append(memory_at_rest())

    starts = range(0, steps, period)
    callbacks = every_callback(
        freeze=[[start + 2, start + 4] for start in starts],
        rollback={"max_loss": 1000, "snapshot_every": 5, "confirm_steps": 1, "outliers": None},
        posthoc={"folder": folder, "snapshot_every": period - 10},
    )
    model = TaughtNet(
        steps, optimizer, faults={start + step: fault for start in starts for step, fault in ((7, NAN), (17, SPIKE))}
    )
    fit(engine, model, [*callbacks, at("on_train_batch_end", measure)], val_check_interval=10)
    return readings
