"""`ballast export` writes the live weights of a run that had no average, and of any run with `--live`."""

import pytest
import safetensors.torch
import torch

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import plain
from tests.support.leaving_out import usually
from tests.support.looping import Job
from tests.support.models import Net, Ramp, filled
from tests.support.releases import needs
from tests.support.running import ENGINES, assert_close, fit, full_weights, logged_messages, on_engines, rank


def exported(path, **options):
    written = lb.save_averaged(path, out := path.with_name(f"rank{rank()}.safetensors"), force=True, **options)
    return safetensors.torch.load_file(out), written.live


def assert_has(weights, expected, tolerance=1e-5):
    assert_close({name: weights[name] for name in expected}, expected, tolerance)


@on_engines(*usually(ENGINES, "single", "fsdp1", "tp", "zero0", "zero3"))
def test_any_engines_checkpoint_gives_its_live_weights(engine, tmp_path):
    expected = plain.train(3).model.state_dict()
    for index, (callbacks, weights_only) in enumerate([([], False), ([], True), ([lb.EMA(0.5)], False)]):
        trainer = fit(engine, Net(3), callbacks, sharded_checkpoint=True)
        trainer.save_checkpoint(path := tmp_path / f"{index}.ckpt", weights_only)
        weights, is_live = exported(path, live=bool(callbacks))
        assert is_live and weights.keys() == Net().state_dict().keys()
        assert_has(weights, {name: expected[name] for name, _ in Net().named_parameters()})


@on_engines("zero2", "zero3")
def test_the_live_weights_of_a_16_bit_run_are_its_masters(engine, tmp_path):
    (trainer := fit(engine, Net(3), precision="bf16-mixed")).save_checkpoint(tmp_path / "a.ckpt")
    weights = exported(tmp_path / "a.ckpt")[0]
    assert_has(weights, full_weights(trainer), 0.02)
    up = weights["net.blocks.0.up.weight"]
    assert up.dtype == torch.float32 and not torch.equal(up, up.bfloat16().float())


def test_a_loops_folder_gives_its_live_weights(tmp_path):
    job = Job("single", [])
    with job.loop as loop:
        job.train(3)
        loop.save(tmp_path / "a.ckpt")
    assert_has(
        exported(tmp_path / "a.ckpt")[0], {name: each.data for name, each in plain.train(3).model.named_parameters()}
    )


@needs("lightning", "2.6", "`EMAWeightAveraging`")
def test_lightnings_own_average_is_not_taken_for_the_live_weights(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(tmp_path, "a", every_n_train_steps=2)]
    fit("single", Ramp(), callbacks, max_steps=2, enable_checkpointing=True)
    found = [exported(tmp_path / "a.ckpt", live=live)[0]["body.w"] for live in (False, True)]
    assert_close(found, [filled(1.5), filled(2)], 0)


def test_the_command_says_which_weights_it_wrote_and_which_it_cannot(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("single", Ramp()).save_checkpoint("plain.ckpt")
    fit("single", Ramp(), [lb.EMA(0.5, weights_only="average")]).save_checkpoint("average.ckpt", weights_only=True)
    for arguments, code, words in (
        (["plain.ckpt"], 0, "Wrote the live weights"),
        (["average.ckpt"], 0, "Wrote the average"),
        (["average.ckpt", "--live"], 1, "holds only the average of EMA, and no live weights"),
        (["plain.ckpt", "--name", "slow"], 1, "no state of `lb.EMA.slow`"),
        (["plain.ckpt", "--live", "--sigma-rel", "0.1"], 1, "Give none with `live`"),
    ):
        assert main(["export", arguments[0], "out.ckpt", "--force", *arguments[1:]]) == code
        assert words in "".join(capsys.readouterr())
    assert main(["inspect", "plain.ckpt"]) == 1
    with pytest.raises(lb.CheckpointError, match=r"no state of `lb\.EMA`"):
        lb.load_averaged("plain.ckpt")
    fit("single", Ramp()).save_checkpoint("plain.ckpt", weights_only=True)
    with pytest.raises(lb.CheckpointError, match="weights only"):
        lb.load_averaged("plain.ckpt")


def test_a_hyperparameter_with_a_secret_is_left_out(tmp_path):
    model, harmless = Ramp(), {"data": "https://host/data?id=5"}
    model.save_hyperparameters(harmless | {"folder": "sftp://me:hunter2@host", "urls": ["https://host/a?sig=hunter2"]})
    fit("single", model).save_checkpoint(tmp_path / "a.ckpt")
    with logged_messages() as messages:
        lb.save_averaged(tmp_path / "a.ckpt", tmp_path / "out.ckpt")
    assert torch.load(tmp_path / "out.ckpt")["hyper_parameters"] == harmless and "left out folder, urls" in messages[0]
