"""The path that CUDA takes for an average in host memory, less the stream: staging, the thread, and the waits."""

import threading

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.shardwise import average
from lightning_ballast.shardwise.offload import Offload
from tests.support import plain_recovery
from tests.support.faulty import SPIKE, FaultyNet
from tests.support.running import assert_close, fit, on_engines, saved_average


@on_engines("single", "ddp", "zero3")
def test_staged_updates_equal_the_plain_loop(engine):
    model, ema = FaultyNet(7, faults={5: SPIKE}), lb.EMA(0.5, device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(average, "is_offloaded", lambda *_: True)
        fit(engine, model, [ema, lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1)], val_check_interval=1)
    expected = plain_recovery.train(7, rolled_back=[5])
    assert_close(saved_average(ema), expected.average)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))


def test_the_work_runs_beside_the_caller_and_its_error_is_not_lost():
    offload, go, target = Offload(), threading.Event(), torch.zeros(1)
    offload.start([target], [torch.ones(1)], lambda: go.wait(30) and target.add_(1))
    assert target == 1
    go.set()
    offload.wait()
    assert target == 2
    offload.start([], [], lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        offload.wait()
