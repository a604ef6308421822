"""`latest_checkpoint` reads all that torch writes, and passes over only what is known to be cut short."""

import os
import zipfile

import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

import lightning_ballast as lb
from tests.support.running import fit, logged_messages


def save(path, step, *, is_zip=True, **tensors):
    contents = {"pytorch-lightning_version": "2.6.0", "global_step": step, "callbacks": {}, "loops": {}}
    torch.save(
        contents | {"state_dict": {"w": torch.ones(999), **tensors}}, path, _use_new_zipfile_serialization=is_zip
    )
    return path


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("forced", ["0", "1"])
def test_every_kind_of_tensor_is_read(tmp_path, monkeypatch, forced, is_zip):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", forced)
    dtypes = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64, torch.complex64)
    tensors = {str(dtype): torch.ones(3).to(dtype) for dtype in dtypes} | {
        "sparse": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "meta": torch.ones(3, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8),
    }
    save(tmp_path / "a.ckpt", 1)
    save(tmp_path / "b.ckpt", 2, is_zip=is_zip, **tensors)
    assert lb.latest_checkpoint(tmp_path) == tmp_path / "b.ckpt"


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("size", [0, 2, 100, 300, -10])
def test_a_file_that_is_cut_anywhere_is_passed_over(tmp_path, size, is_zip):
    whole, cut = save(tmp_path / "a.ckpt", 1), save(tmp_path / "b.ckpt", 2, is_zip=is_zip)
    cut.write_bytes(cut.read_bytes()[:size])
    assert lb.latest_checkpoint(tmp_path) == whole


def with_a_broken_pickle(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, b"\xff" + data if name.endswith("data.pkl") else data)


@pytest.mark.parametrize("spoil", [with_a_broken_pickle, lambda path: path.write_text("version https://git-lfs")])
def test_any_other_failure_is_an_error_and_no_fresh_start(tmp_path, spoil):
    save(tmp_path / "a.ckpt", 1)
    spoil(save(tmp_path / "b.ckpt", 2))
    with pytest.raises(lb.CheckpointError, match=r"Cannot read .*b\.ckpt.*move it out of"):
        lb.latest_checkpoint(tmp_path)


@pytest.mark.parametrize("protocol", ["", "file://"])
@pytest.mark.parametrize(
    "steps",
    [
        {"epoch0_step3": 4, "epoch1_step3": 8, "epoch2_step1": 10},
        {"acc_step=9-step=1": 1, "acc_step=7-step=3": 3},
        {"step=900": 900, "step=1,000": 1000},
        {"step=500": 500, "epoch9_step3": 903},
    ],
)
def test_a_number_in_a_name_need_not_be_the_step(tmp_path, protocol, steps):
    paths = [save(tmp_path / f"{name}.ckpt", step) for name, step in steps.items()]
    os.utime(paths[-1], (0, 0))  # A copy has times of its own.
    assert str(lb.latest_checkpoint(f"{protocol}{tmp_path}")) == f"{protocol}{paths[-1]}"


def test_a_name_that_a_later_epoch_has_overwritten_is_found(tmp_path):
    os.utime(save(tmp_path / "step_20.ckpt", 20), (0, 0))
    newest = save(tmp_path / "step_10.ckpt", 30)
    (tmp_path / "step_5.ckpt").symlink_to("nothing")
    assert lb.latest_checkpoint(tmp_path) == newest


@pytest.mark.parametrize("protocol", ["", "file://"])
def test_a_runs_folder_stands_for_its_newest_good_checkpoint(tmp_path, protocol):
    (run := tmp_path / "run").mkdir()
    _, newest, cut = (save(run / f"step={step}.ckpt", step) for step in (1, 2, 3))
    cut.write_bytes(cut.read_bytes()[:100])
    assert lb.save_averaged(f"{protocol}{run}", tmp_path / "model.safetensors").step == 2
    with pytest.raises(lb.ConfigurationError, match="the checkpoint itself"):
        lb.save_averaged(run, newest, force=True)
    with pytest.raises(lb.CheckpointError, match="Give the path of one checkpoint"):
        lb.load_averaged(f"{protocol}{tmp_path}")


def test_a_runs_folder_as_ckpt_path_points_to_latest_checkpoint(tmp_path):
    save(tmp_path / "step=1.ckpt", 1)
    with pytest.raises(lb.CheckpointError, match=r"lb\.latest_checkpoint\(folder\)"):
        fit("single", BoringModel(), [lb.ExactResume()], ckpt_path=tmp_path)


def test_weights_only_files_are_named_if_there_is_nothing_else(tmp_path):
    torch.save({"pytorch-lightning_version": "2.6.0", "global_step": 9, "state_dict": {}}, tmp_path / "best.ckpt")
    with logged_messages() as messages:
        assert lb.latest_checkpoint(tmp_path) is None
        assert save(tmp_path / "full.ckpt", 1) == lb.latest_checkpoint(tmp_path)
    (message,) = messages
    assert "only weights, and no training state: best.ckpt" in message
