"""From three ranks on, a sum's last bits depend on the layout of DDP's buckets, which its first backward changes."""

import pytest

import lightning_ballast as lb
from tests.callbacks.resume.running import assert_goes_on_to_the_bit, checkpoints, run, saving
from tests.hosts.scripts import check_every_safe_point
from tests.support.running import on_engines
from tests.support.shuffled import Job


@pytest.mark.parametrize("thaws", [False, True], ids=["plain", "with-a-thaw"])
@on_engines("ddp", ranks=3)
def test_a_trainer_goes_on_to_the_bit(engine, thaws, tmp_path):
    def freezer():
        return [lb.LayerFreezer({"blocks.0": 2})] * thaws

    whole = run(engine, Job(), [*freezer(), saving(tmp_path, "on_train_batch_end")], max_epochs=1)
    for path in checkpoints(tmp_path)[:3]:
        assert_goes_on_to_the_bit(run(engine, Job(), freezer(), path, max_epochs=1), whole, path)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in whole.model.parameters())


@on_engines("ddp", "fsdp2", ranks=3)
def test_a_loop_goes_on_to_the_bit(engine, tmp_path):
    check_every_safe_point(engine, tmp_path, every=3, size=3)
