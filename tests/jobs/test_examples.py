import runpy

import pytest
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from tests.support import ROOT
from tests.support.running import at

EXAMPLES = ROOT / "docs" / "examples"


def test_fine_tuning_with_a_frozen_then_thawed_backbone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {})  # `seed_everything` writes to it
    states = []

    def look(trainer, module):
        states.append(torch.cat([tensor.flatten() for tensor in module.backbone.state_dict().values()]))

    with isolate_rng():
        accuracy = runpy.run_path(EXAMPLES / "fine_tune.py")["main"](at("on_train_batch_start", look))
    assert [torch.equal(state, states[0]) for state in states] == [True] * 51 + [False] * 149
    assert accuracy > 0.9


def test_the_plain_loop_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(EXAMPLES / "plain_loop.py")["main"]
    main(50)
    assert main(150) == pytest.approx((3, 1), abs=1e-3)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-150.ckpt", "step-50.ckpt"]
