"""BlackBox runs a step again on a device, inside the job and after it."""

import pytest
import torch

import lightning_ballast as lb
from tests.support import small
from tests.support.devices import on_devices
from tests.support.faulty import SPIKE
from tests.support.releases import DEVICE
from tests.support.running import assert_close, incidents


class Recurrent(small.Small):
    def __init__(self, faults):
        super().__init__(faults, rnn=lambda: torch.nn.GRU(4, 4, num_layers=2, dropout=0.5))

    def loss(self, x, y):
        return super().loss(self.rnn(x)[0], y)


def run(model, folder, **options):
    callbacks = [lb.SpikeRollback(500), lb.BlackBox(**options)]
    small.fit(model, callbacks, default_root_dir=folder)
    (incident,) = incidents(folder)
    return incident


@on_devices("cuda", "mps", "standin")
def test_a_replay_draws_the_same_numbers(tmp_path):
    incident = run(small.Small({0: SPIKE}, dropout=0.5), tmp_path)
    loss = lb.replay(incident["recording"], small.Small({0: SPIKE}, dropout=0.5).to(DEVICE))
    assert (loss.device.type, loss.item()) == (DEVICE, pytest.approx(incident["loss"]))


@on_devices("cuda")
def test_cudnns_own_dropout_is_repeated_and_the_second_run_leaves_no_trace(tmp_path):
    incident = run(rerun := Recurrent({5: SPIKE}), tmp_path / "rerun")
    run(recorded := Recurrent({5: SPIKE}), tmp_path / "recorded", rerun=False)
    assert incident["reproducible"]
    assert_close(rerun.state_dict(), recorded.state_dict(), 0)
