"""Callbacks that the first release pickled, before and after a run, still open and go on."""

import pickle

import lightning_ballast as lb
from tests.support import ROOT, plain_recovery
from tests.support.everything import TaughtNet
from tests.support.running import assert_close, fit, saved_average

# It holds `every_callback` with `freeze=2`, unused and after four steps of `TaughtNet`. Never regenerate it.
FIXTURE = ROOT / "tests" / "fixtures" / "callbacks-1.pickle"
EXPECTED = {"frozen": lambda step: ["net.blocks.0"] * (step < 2), "clip": True}


def test_unused_ones_train_as_new_ones_do(tmp_path):
    callbacks, model = pickle.loads(FIXTURE.read_bytes())["unused"], TaughtNet(4)
    callbacks[1].folder = tmp_path
    fit("single", model, callbacks)
    assert_close(model.seen["validate"], [plain_recovery.train(4, **EXPECTED).output(averaged=True)])


def test_used_ones_hold_their_state():
    used = {type(callback): callback for callback in pickle.loads(FIXTURE.read_bytes())["used"]}
    average, expected = saved_average(used[lb.EMA]), plain_recovery.train(4, **EXPECTED).average
    assert_close({name: average[name] for name in expected}, expected)
    assert used[lb.LayerFreezer].state_dict()["optimizer_notes"]["missed_steps"]["net.blocks.0.gain"] == 2
    assert used[lb.GradientClip].state_dict()["optimizers"][0]["steps"] == used[lb.StepTimer].timings.steps == 4
    assert not used[lb.UnusedParameters].report.has_findings
