"""Damage that leaves a file's size and structure alone is noticed by whatever reads it."""

import weakref

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.checkpoint.contents import check_whole
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.cli import main
from tests.support import ROOT
from tests.support.looping import Job
from tests.support.models import Linear, Ramp, Vector
from tests.support.running import assert_close, at, fit, from_all_ranks, logged_messages, on_engines, rank

LIVE, AVERAGE = 2.0, 1.25


class Long(Linear):
    """A `Ramp` of two tensors that fill most of each file."""

    def __init__(self, batches=2):
        super().__init__([-1.0] * 4000, batches)
        self.zeros = Vector(10)

    def forward(self):
        return super().forward() + 0 * self.zeros(self.one()).sum()


def edit(file, change):
    if rank() == 0:
        file.write_bytes(change(file.read_bytes()))
    from_all_ranks(None)


def zero_the_second_half(data):
    return data[: len(data) // 2].ljust(len(data), b"\0")


def change_one_of(value):
    run = torch.full((8,), value).numpy().tobytes()
    return lambda data: data.replace(run, run[:-1] + b"\x41", 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "file"), [("fsdp2", "rank-00001.*"), ("zero3", "rank-00001.*"), ("fsdp2", "__1_0.distcp")]
)
def test_a_file_whose_second_half_is_zeros_is_passed_over_and_refused(engine, file, tmp_path):
    for name, steps in (("old", 1), ("new", 2)):
        fit(engine, Long(steps), [lb.EMA(0.5)], sharded_checkpoint=True).save_checkpoint(tmp_path / f"{name}.ckpt")
    edit(next((path := tmp_path / "new.ckpt").rglob(file)), zero_the_second_half)
    assert lb.latest_checkpoint(tmp_path) == tmp_path / "old.ckpt"
    assert main(["inspect", str(path)]) == 1
    with pytest.raises(lb.CheckpointError, match=r"it is (damaged|cut short)"):
        fit(engine, Long(), [lb.EMA(0.5)], sharded_checkpoint=True, ckpt_path=path)
    if file.startswith("rank"):
        assert main(["export", str(path), str(tmp_path / "out.safetensors")]) == 1
        assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "file", "value"),
    [
        ("single", "a.ckpt", AVERAGE),
        ("ddp", "a.ckpt", LIVE),
        ("fsdp1", "__0_0.distcp", LIVE),
        ("zero3", "*rank_1*optim_states.pt", LIVE),
    ],
)
def test_one_changed_byte_is_found_by_verify_and_by_a_resume(engine, file, value, tmp_path):
    fit(engine, Long(), [lb.EMA(0.5)], sharded_checkpoint=True).save_checkpoint(path := tmp_path / "a.ckpt")
    assert main(["inspect", "--verify", str(path)]) == 0
    from_all_ranks(None)
    edit(next(tmp_path.rglob(file)), change_one_of(value))
    assert (main(["inspect", str(path)]), main(["inspect", "--verify", str(path)])) == (0, 1)
    assert lb.latest_checkpoint(tmp_path) == path
    with pytest.raises(lb.CheckpointError, match="none of them loads"):
        lb.latest_checkpoint(tmp_path, verify=True)
    with pytest.raises(lb.CheckpointError, match="it is damaged"):
        fit(engine, Long(), [lb.StepTimer()], sharded_checkpoint=True, ckpt_path=path)
    if value == AVERAGE:
        with pytest.raises(lb.CheckpointError, match="it is damaged"):
            lb.load_averaged(path)
    else:
        assert_close(lb.load_averaged(path)["body.w"], torch.full((4000,), AVERAGE), 0)


def test_a_damaged_snapshot_is_left_out(tmp_path):
    posthoc = lb.PostHocEMA(tmp_path / "posthoc", snapshot_every=1)
    fit("single", Long(4), [posthoc]).save_checkpoint(tmp_path / "a.ckpt")
    edit(min(posthoc.folder.rglob("*.safetensors")), zero_the_second_half)
    with logged_messages() as messages:
        rebuilt = lb.load_averaged(tmp_path / "a.ckpt", sigma_rel=0.075)["body.w"]
    assert "1 of 6 snapshots are not whole" in messages[0]
    assert rebuilt.min() == rebuilt.max() > 3


@on_engines("ddp")
def test_a_loop_that_finds_damage_has_changed_nothing(engine, tmp_path):
    job = Job(engine, [])
    with job.loop as loop:
        job.train(1)
        loop.save(tmp_path)
        job.train(2)
        file, before = next(tmp_path.glob("*-model/rank-00001.*")), job.weights()
        edit(file, lambda data: data[:-300] + bytes([data[-300] ^ 1]) + data[-299:])
        with pytest.raises(lb.CheckpointError, match="it is damaged"):
            loop.load(tmp_path)
        assert_close(job.weights(), before, 0)


def test_a_checkpoint_that_torch_saved_without_checksums_opens(tmp_path):
    trainer = fit("single", Long(), [lb.EMA(0.5)])
    torch.serialization.set_crc32_options(False)
    try:
        trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert lb.latest_checkpoint(tmp_path, verify=True) == path
    assert fit("single", Long(3), [lb.EMA(0.5)], ckpt_path=path, max_epochs=2).global_step > 2


@pytest.mark.parametrize("name", ["format-1.ckpt", "format-1/sharded.ckpt"])
def test_released_checkpoints_verify(name):
    assert main(["inspect", "--verify", str(ROOT / "tests" / "fixtures" / name)]) == 0


@on_engines("ddp")
def test_ranks_that_load_different_steps_stop_together(engine, tmp_path):
    for steps in (1, 2):
        fit(engine, Long(steps)).save_checkpoint(tmp_path / f"{steps}.ckpt")
    with pytest.raises(lb.CheckpointError, match=r"step 1 from .* and step 2 from"):
        fit(engine, Long(), [lb.StepTimer()], ckpt_path=tmp_path / f"{rank() + 1}.ckpt")


@on_engines("ddp")
def test_one_rank_alone_may_read_a_checkpoint_through_the_strategy(engine, tmp_path):
    fit(engine, Long(), [lb.EMA(0.5)]).save_checkpoint(path := tmp_path / "a.ckpt")
    read = []

    def read_on_rank_0(trainer, _):
        if trainer.is_global_zero:
            read.append(trainer.strategy.load_checkpoint(checkpoint_path=path)["state_dict"]["body.w"])

    fit(engine, Long(), [lb.EMA(0.5), lb.ExactResume(0), at("on_train_epoch_end", read_on_rank_0)])
    assert_close(read, [torch.full((4000,), LIVE)] * (rank() == 0), 0)


def test_a_checked_file_is_let_go_at_once(tmp_path):
    """Its mapping would hold a removed checkpoint's space on the disk, and to free that would stall a later step."""
    fit("single", Ramp(), [lb.EMA()]).save_checkpoint(tmp_path / "last.ckpt")
    check_whole(stored := read_checkpoint(tmp_path / "last.ckpt"), every_value=True)
    reference = weakref.ref(stored)
    del stored
    assert reference() is None
