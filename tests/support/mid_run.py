"""Callbacks for jobs that change their model between two batches."""

import lightning_ballast as lb
from tests.support.running import at


def at_batch(number, action):
    """A callback that calls `action(module, optimizer)` before that batch."""
    return at("on_train_batch_start", lambda t, module: module.batch_number == number and action(module, *t.optimizers))


def rolling_back():
    return lb.SpikeRollback(100, snapshot_every=2, confirm_steps=0)
