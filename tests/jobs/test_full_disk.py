"""A full disk costs nothing that was written before."""

import json

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from tests.support.disk import disk_that_fills_up
from tests.support.faulty import NAN, FaultyRamp
from tests.support.models import Ramp, filled
from tests.support.running import (
    assert_close,
    fit,
    from_all_ranks,
    on_engines,
)


@on_engines("ddp")
def test_a_full_disk_keeps_the_earlier_incidents(engine, tmp_path):
    def run(*more):
        fit(engine, FaultyRamp(faults={1: NAN, 3: NAN}), [lb.NonFiniteGuard(), *more], default_root_dir=tmp_path)

    path = tmp_path / "ballast_incidents.jsonl"
    with disk_that_fills_up(on_rank=0, at_step=3, size=lambda: path.stat().st_size + 9) as fill:
        run(fill)
    run()
    from_all_ranks(None)
    first, cut, *later = path.read_text().splitlines()
    assert (len(cut), [json.loads(line)["step"] for line in (first, *later)]) == (9, [1, 1, 3])


@on_engines("fsdp2")
def test_a_full_disk_keeps_the_earlier_posthoc_snapshots(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
    callbacks = [lb.PostHocEMA(tmp_path / "snapshots", 0.1, snapshot_every=1), saver]
    with (
        disk_that_fills_up(on_rank=1, at_step=2, size=lambda: 64) as fill,
        pytest.raises(lb.StorageError, match=r"Cannot write the average to .*step-0+3.*File too large"),
    ):
        fit(engine, Ramp(), [*callbacks, fill], enable_checkpointing=True, sharded_checkpoint=True)
    assert sorted(file.name for file in tmp_path.glob("snapshots/*/rank-00001*")) == ["rank-00001.safetensors"] * 2
    assert_close(lb.load_averaged(tmp_path / "last.ckpt", sigma_rel=0.1)["body.w"], filled(2 - 0.5**7.9372))
