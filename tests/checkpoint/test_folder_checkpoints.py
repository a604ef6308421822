"""In a checkpoint that is a folder, each rank writes and reads its own part of the average."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_ballast as lb
from lightning_ballast.checkpoint.contents import check_whole
from lightning_ballast.checkpoint.readers import dcp_folder, read_checkpoint
from lightning_ballast.cli import main
from tests.support import plain
from tests.support.leaving_out import usually
from tests.support.models import Net, Ramp
from tests.support.running import assert_close, fit, from_all_ranks, leftovers, logged_messages, on_engines, rank

FOLDER_ENGINES = ("fsdp1", "fsdp2", "tp", "zero0", "zero2", "zero3")


@on_engines(*usually(FOLDER_ENGINES, "fsdp1", "tp", "zero0", "zero3"))
def test_each_element_is_written_once_and_rotation_takes_it_along(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    trainer = fit(engine, Net(3), [lb.EMA(0.5), saver], enable_checkpointing=True, sharded_checkpoint=True)
    files = sorted(tmp_path.rglob("*.safetensors"))
    assert [str(file.relative_to(tmp_path)) for file in files] == [
        f"step=3.ckpt/ballast.EMA/rank-0000{i}.safetensors" for i in (0, 1)
    ]
    sizes = [sum(tensor.numel() for tensor in safetensors.torch.load_file(file).values()) for file in files]
    expected = plain.train(3).average
    assert min(sizes) > 0 and sum(sizes) == sum(tensor.numel() for tensor in expected.values())
    assert_close({name: lb.load_averaged(saver.best_model_path)[name] for name in expected}, expected)
    assert not leftovers(trainer)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@on_engines("fsdp2", "zero3")
def test_saving_gathers_nothing(engine, tmp_path):
    ema, allocations = lb.EMA(0.5), Allocations()
    trainer, state_dict = fit(engine, Net(1), [ema], sharded_checkpoint=True), ema.state_dict

    def watched():
        with allocations:
            return state_dict()

    ema.state_dict = watched
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert "tensors" in state_dict()["average"]  # asked for directly, it is whole
    assert (tmp_path / "last.ckpt" / "ballast.EMA").is_dir()
    assert allocations.largest < 235  # the average's elements


def missing(folder):
    (folder / "new.ckpt" / "ballast.EMA" / "rank-00001.safetensors").unlink()


def cut(folder):
    file = folder / "new.ckpt" / "ballast.EMA" / "rank-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4])


def stale(folder):
    shutil.copy(*(Path(folder, name, "ballast.EMA", "rank-00001.safetensors") for name in ("old.ckpt", "new.ckpt")))


@pytest.mark.parametrize(
    ("damage", "message"), [(missing, "missing"), (cut, "cut short"), (stale, "from another save")]
)
@on_engines("fsdp2", "zero3")
def test_a_half_written_average_is_never_taken_for_whole(engine, damage, message, tmp_path):
    for name, steps in (("old", 1), ("new", 2)):
        fit(engine, Ramp(steps), [lb.EMA()], sharded_checkpoint=True).save_checkpoint(tmp_path / f"{name}.ckpt")
    if rank() == 0:
        damage(tmp_path)
    from_all_ranks(None)
    ema = lb.EMA()
    with pytest.raises(lb.CheckpointError, match=f"rank-00001.safetensors: it is {message}"):
        fit(engine, Ramp(), [ema], sharded_checkpoint=True, ckpt_path=tmp_path / "new.ckpt")
    assert ema.num_updates == 0
    with pytest.raises(lb.CheckpointError, match=message):
        lb.load_averaged(tmp_path / "new.ckpt")
    with logged_messages() as messages:
        assert lb.latest_checkpoint(tmp_path) == tmp_path / "old.ckpt"
    assert len(messages) == (rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "file"), [("fsdp2", "__1_0.distcp"), ("zero2", "*rank_1*optim*"), ("zero3", "*rank_1*model*")]
)
def test_a_folder_that_lacks_a_ranks_file_is_not_the_latest(engine, file, tmp_path):
    fit(engine, Ramp(1), sharded_checkpoint=True).save_checkpoint(tmp_path / "last.ckpt")
    if rank() == 0:
        assert lb.latest_checkpoint(tmp_path) == tmp_path / "last.ckpt"
        next(tmp_path.rglob(file)).unlink()
        with pytest.raises(lb.CheckpointError, match="none of them loads"):
            lb.latest_checkpoint(tmp_path)


@on_engines("fsdp2")
def test_only_rank_0_opens_the_files_of_all_ranks_to_check_them(engine, tmp_path):
    fit(engine, Ramp(1), sharded_checkpoint=True).save_checkpoint(path := tmp_path / "a.ckpt")
    with mock.patch.object(dcp_folder, "RangeReader", side_effect=dcp_folder.RangeReader) as opening:
        check_whole(read_checkpoint(path), every_value=True, rank=rank(), ranks=2)
    assert len({call.args for call in opening.call_args_list}) == (2, 1)[rank()]


@on_engines("fsdp2")
def test_a_state_that_has_lost_its_folder_says_so(engine, tmp_path):
    fit(engine, Ramp(), [lb.EMA()], sharded_checkpoint=True).save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(lb.CheckpointError, match=r"inside the checkpoint's folder.*ballast export"):
        lb.EMA().load_state_dict(torch.load(tmp_path / "last.ckpt" / "meta.pt")["callbacks"]["ballast.EMA"])
    assert lb.latest_checkpoint(tmp_path / "nothing") is None


def test_the_latest_checkpoint_may_lie_in_a_subfolder_and_is_no_export(tmp_path):
    model, path = Ramp(), tmp_path / "val" / "loss=1.ckpt"  # as a metric's name with a slash makes it
    fit("single", model, [lb.EMA(), lb.InputNormalizer({"x": 2}, optional="x")]).save_checkpoint(path)
    assert main(["export", str(path), str(tmp_path / "averaged.ckpt")]) == 0
    assert lb.latest_checkpoint(tmp_path) == path
