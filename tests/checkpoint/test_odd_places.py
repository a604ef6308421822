"""Names that look like patterns, folders that cannot be reached, and files that outgrow the memory."""

import errno
import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.checkpoint.readers import archives
from lightning_ballast.cli import main
from tests.support.looping import Job
from tests.support.models import Ramp, filled
from tests.support.running import assert_close, fit, from_all_ranks, on_engines


def rotate(engine, folder, steps, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, monitor="step", mode="max")
    options |= {"enable_checkpointing": True, "sharded_checkpoint": True, "max_steps": steps}
    trainer = fit(engine, Ramp(), [lb.EMA(0.5), saver], **options)
    from_all_ranks(None)
    return trainer


@on_engines("single", "fsdp2")
def test_a_name_in_a_bucket_is_no_pattern(engine, bucket):
    with bucket.reachable() as store:
        rotate(engine, other := f"{bucket.url}/gpus=1", 1)
        rotate(engine, own := f"{bucket.url}/gpus=[0,1]", 2)
        for folder, step, average in ((other, 1, 0.5), (own, 2, 1.25)):
            assert [name.rpartition("/")[2] for name in store.ls(folder, refresh=True)] == [f"step={step}.ckpt"]
            assert_close(lb.load_averaged(lb.latest_checkpoint(folder))["body.w"], filled(average), 0)


@pytest.mark.parametrize("name", ["widths=[16,8]", "lr=*", "lr=?"])
def test_a_loop_keeps_one_save_under_any_name(name, tmp_path):
    (other := tmp_path / "lr=1" / "last.ckpt" / "loop-00000000-model").mkdir(parents=True)
    with Job("single", []).loop as loop:
        for _ in range(2):
            loop.save(f"file://{tmp_path}/{name}/last.ckpt")
    assert len(list((tmp_path / name / "last.ckpt").iterdir())) == 3 and other.exists()


@on_engines("zero2")
def test_deepspeed_resumes_its_own_run_from_a_name_with_brackets(engine, tmp_path):
    for name, steps in (("gpus=1", 1), ("gpus=[0,1]", 2)):
        fit(engine, Ramp(), [lb.EMA(0.5)], max_steps=steps).save_checkpoint(tmp_path / name / "a.ckpt")
    model = Ramp()
    fit(engine, model, [lb.EMA(0.5)], ckpt_path=tmp_path / "gpus=[0,1]" / "a.ckpt", max_epochs=2)
    assert_close(model.seen["train"][0], filled(2), 0)


def test_a_folder_that_cannot_be_reached_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    (stale := tmp_path / "mount").mkdir()
    stat = os.stat

    def failing(path, **options):
        if str(path).startswith(str(stale)):
            raise OSError(errno.ESTALE, "Stale file handle")
        return stat(path, **options)

    # This is how Python 3.14 has them.
    for name, test in (("exists", os.path.exists), ("is_dir", os.path.isdir), ("is_file", os.path.isfile)):
        monkeypatch.setattr(Path, name, test)
    monkeypatch.setattr(Path, "stat", failing)
    monkeypatch.setattr(os, "stat", failing)
    for read in (lb.latest_checkpoint, lb.load_averaged):
        with pytest.raises(lb.StorageError, match=r"Cannot reach .*: File name too long"):
            read(tmp_path / ("x" * 300))
    for read, path in ((lb.latest_checkpoint, tmp_path), (lb.load_averaged, stale / "a.ckpt")):
        with pytest.raises(lb.StorageError, match=r"Cannot reach .*mount.*: Stale file handle"):
            read(path)
    assert lb.latest_checkpoint(tmp_path / "missing" / "run") is None


@pytest.mark.parametrize("can_map", [True, False])
def test_a_file_that_is_larger_than_the_memory_is_read(can_map, tmp_path, monkeypatch):
    fit("single", Ramp(), [lb.EMA(0.5)]).save_checkpoint(small := tmp_path / "small")
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # Swap counts too.
    path = tmp_path / "a.ckpt"
    with zipfile.ZipFile(small) as source, path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for record in source.infolist():
            if "/data/" in record.filename:  # A hole takes no room on the disk. torch aligns a record's values.
                hole = size * record.filename.endswith("/0") + -(file.tell() + 30 + len(record.filename)) % 64
                archive.start_dir = file.seek(hole, os.SEEK_CUR)
            archive.writestr(record.filename, source.read(record))
    if not can_map:  # Under strict accounting, Linux refuses every private mapping of that size.
        monkeypatch.setattr(archives, "_mapped", lambda _: None)
    assert path.stat().st_size > size and lb.latest_checkpoint(tmp_path, verify=True) == path
    assert (main(["inspect", str(path)]), main(["export", str(path), str(tmp_path / "out.safetensors")])) == (0, 0)
    for weights in (lb.load_averaged(path), safetensors.torch.load_file(tmp_path / "out.safetensors")):
        assert torch.equal(weights["body.w"], filled(3.0625))
