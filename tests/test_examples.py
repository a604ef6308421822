import runpy
from pathlib import Path

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from tests.support.running import at

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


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
