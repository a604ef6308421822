"""Checkpoints without a Trainer: `load_averaged`, `ballast export` and `ballast inspect`."""

import argparse
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import plain
from tests.support.models import VOCABULARY, Net, Network, Ramp, filled
from tests.support.plugin import on_ranks
from tests.support.releases import needs
from tests.support.running import ENGINES, assert_close, fit, full_weights, logged_messages, on_engines

TOKENS = torch.arange(VOCABULARY)


class Configured(Net):
    def __init__(self, batches=2, options=None):
        super().__init__(batches)
        self.save_hyperparameters()


def train_and_save(engine, path, weights_only=False, ema=None, **options):
    model = Configured(3, argparse.Namespace(only="pickle can rebuild this"))
    callbacks = [ema or lb.EMA(0.5, exclude="net.blocks.0.up"), lb.GradientClip(), lb.LayerFreezer("net.blocks.1.gain")]
    fit(engine, model, callbacks, **options).save_checkpoint(path, weights_only)
    return model.seen["validate"][-1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.ckpt"
    return path, train_and_save("single", path)


@pytest.mark.parametrize(
    ("engine", "options"),
    [(engine, {}) for engine in (*ENGINES[1:], "zero3-small-groups")]
    + [(engine, {"sharded_checkpoint": True}) for engine in ("fsdp1", "fsdp2", "tp")]
    + [("zero3", {"precision": "bf16-mixed"})],
    ids=str,
)
def test_any_checkpoint_gives_the_model_that_was_validated(engine, options, tmp_path):
    validated = on_ranks(2, train_and_save, engine, tmp_path / "run.ckpt", **options)[0]
    model = Net().eval()
    model.load_state_dict(lb.load_averaged(tmp_path / "run.ckpt"))
    assert_close(model.net(TOKENS), validated, 0.03 if "precision" in options else 1e-6)
    assert model.net.tokens.forwards == 3
    assert main(["export", str(tmp_path / "run.ckpt"), str(tmp_path / "out.ckpt")]) == 0
    assert_close(Configured.load_from_checkpoint(tmp_path / "out.ckpt").state_dict(), model.state_dict(), 0)


@needs("lightning", "2.5.5", "DeepSpeedStrategy's `exclude_frozen_parameters`")
@on_engines("zero2", "zero3")
def test_a_checkpoint_without_frozen_weights_gives_the_rest(engine, tmp_path):
    model = Net(3)
    model.net.tokens.embed.requires_grad_(False)  # tied, so DeepSpeed drops it under one of its names only
    trainer = fit(engine, model, [lb.EMA(0.5)], strategy_options={"exclude_frozen_parameters": True})
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    fresh = Net().eval()
    fresh.load_state_dict(lb.load_averaged(tmp_path / "run.ckpt"), strict=False)
    assert_close(fresh.net(TOKENS), model.seen["validate"][-1], 1e-6)


def with_second_names(model):
    model.net.blocks[0].also_up, model.net.blocks[1].also_up = model.net.blocks[0].up, model.net.blocks[1].up
    return model


@pytest.mark.parametrize(
    "without_frozen",
    [False, pytest.param(True, marks=needs("lightning", "2.5.5", "DeepSpeedStrategy's `exclude_frozen_parameters`"))],
)
@on_engines("zero2", "zero3")
def test_a_module_under_two_names_that_is_frozen_or_not_averaged(engine, without_frozen, tmp_path):
    model = with_second_names(Net(3))
    model.net.blocks[0].up.requires_grad_(False)
    ema, options = lb.EMA(0.5, exclude="net.blocks.1.up"), {"exclude_frozen_parameters": True} if without_frozen else {}
    fit(engine, model, [ema], strategy_options=options).save_checkpoint(tmp_path / "run.ckpt")
    fresh = with_second_names(Net()).eval()
    fresh.load_state_dict(lb.load_averaged(tmp_path / "run.ckpt"), strict=not without_frozen)
    assert_close(fresh.net(TOKENS), model.seen["validate"][-1], 1e-6)


def test_export_as_safetensors_and_as_a_checkpoint(saved, tmp_path):
    source, validated = saved
    out = tmp_path / "net.safetensors"
    assert main(["export", str(source), str(out), "--module", "net"]) == 0
    network = Network().eval()
    network.load_state_dict(safetensors.torch.load_file(out))
    assert_close(network(TOKENS), validated, 0)

    assert main(["export", str(source), str(out), "--dtype", "bfloat16", "--force"]) == 0
    assert {tensor.dtype for tensor in safetensors.torch.load_file(out).values()} == {torch.bfloat16, torch.long}

    with logged_messages() as messages:
        assert main(["export", str(source), str(tmp_path / "out.ckpt")]) == 0
    assert "left out options" in messages[0]
    assert torch.load(tmp_path / "out.ckpt", weights_only=True)["hyper_parameters"] == {"batches": 3}
    assert Configured.load_from_checkpoint(tmp_path / "out.ckpt").batches == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.safetensors", "out.ckpt"]


def test_inspect(saved, capsys):
    assert main(["inspect", str(saved[0])]) == 0
    printed = capsys.readouterr().out
    for part in (
        "one file, step 3",
        "EMA\n",
        "num_updates: 3",
        "10 tensors, 192 elements",
        "rule: AdaptiveNorm",
        "frozen: net.blocks.1.gain",
    ):
        assert part in printed


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_no_pickled_code_runs_and_a_cut_file_is_named(engine, tmp_path, capsys):
    path, sprung = tmp_path / "run.ckpt", tmp_path / "sprung"
    on_ranks(2, train_and_save, engine, path, sharded_checkpoint=True)
    expected = lb.load_averaged(path)
    for file in [path] if path.is_file() else path.rglob("*.pt"):
        torch.save(torch.load(file, weights_only=False) | {"trap": Trap(sprung)}, file)
    for file in path.glob(".metadata"):
        index = pickle.loads(file.read_bytes())
        index.storage_meta = Trap(sprung)
        file.write_bytes(pickle.dumps(index))
    assert_close(lb.load_averaged(path), expected, 0)
    assert (main(["inspect", str(path)]), main(["export", str(path), str(tmp_path / "out.ckpt")])) == (0, 0)
    assert not sprung.exists()

    for file in [path] if path.is_file() else [*path.glob("*.distcp"), *path.rglob("*optim_states.pt")]:
        file.write_bytes(file.read_bytes()[:999])
    capsys.readouterr()
    assert main(["export", str(path), str(tmp_path / "cut.ckpt")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cut short" in line


def newer(source, path):
    checkpoint = torch.load(source, weights_only=False)
    checkpoint["callbacks"]["ballast.EMA"]["format_version"] = 99
    torch.save(checkpoint, path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda source, path: None, "does not exist"),
        (lambda source, path: path.mkdir(), "no FSDP or DeepSpeed checkpoint"),
        (lambda source, path: path.write_text("hello"), "torch did not save it"),
        (lambda source, path: torch.save(Network().state_dict(), path), "no Lightning checkpoint"),
        (lambda source, path: torch.save([1], path), "no Lightning checkpoint"),
        (newer, "format version 99.*Upgrade"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(saved, make, message, tmp_path, capsys):
    path = tmp_path / "bad.ckpt"
    make(saved[0], path)
    with pytest.raises(lb.CheckpointError, match=message):
        lb.load_averaged(path)
    capsys.readouterr()
    assert (main(["inspect", str(path)]), main(["export", str(path), str(tmp_path / "out.ckpt")])) == (1, 1)
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert not (tmp_path / "out.ckpt").exists()


def test_a_checkpoint_from_before_the_first_update(tmp_path):
    train_and_save("single", tmp_path / "early.ckpt", ema=lb.EMA(start_step=9))
    with pytest.raises(lb.CheckpointError, match="before the first update"):
        lb.load_averaged(tmp_path / "early.ckpt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old.safetensors"], "exists. Give another name, or pass --force"),
        (["run.ckpt", "--force"], "the checkpoint itself"),
        (["out.bin"], "ends in .safetensors or .ckpt"),
        (["missing/out.ckpt"], "Cannot write missing/out.ckpt: No such file"),
        (["old.safetensors", "--force", "--module", "model"], "The model has 'net'"),
    ],
)
def test_a_bad_output_changes_nothing(saved, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(saved[0], "run.ckpt")
    Path("old.safetensors").write_text("old")
    assert main(["export", "run.ckpt", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert (len(list(tmp_path.iterdir())), Path("old.safetensors").read_text()) == (2, "old")


def stop_at_step_2(engine, folder, callback):
    saver = ModelCheckpoint(folder, "old", every_n_train_steps=2)
    fit(engine, Ramp(), [callback, saver], max_steps=2, enable_checkpointing=True)
    return folder / "old.ckpt"


@needs("lightning", "2.6", "`EMAWeightAveraging`")
@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_taking_over_from_lightnings_weight_averaging(engine, tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    # Its first update copies the weights, so it reads 1, 1.5, and would go on with 2.25, 3.125.
    path = stop_at_step_2("single" if engine == "single" else "ddp", tmp_path, EMAWeightAveraging(decay=0.5))
    assert_close(lb.load_averaged(path), {"body.w": filled(1.5)}, 0)
    model, ema = Ramp(), lb.EMA(0.5)
    with logged_messages() as messages:
        trainer = fit(engine, model, [ema], ckpt_path=path)
    assert_close([model.seen["train"][0], model.seen["validate"][-1]], [filled(2), filled(3.125)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert ema.num_updates == 4
    assert not any("afresh" in message for message in messages)


@pytest.mark.parametrize("ready", [True, False])
@on_engines("single", "ddp", "zero2")
def test_taking_over_from_an_ema_state_dict(engine, ready, tmp_path):
    expected, writer = plain.train(2), Callback()
    average = {name: tensor.float() for name, tensor in expected.average.items()}
    entries = {
        "ema_state_dict": expected.model.state_dict()
        | average
        | {"net.tokens.head.weight": average["net.tokens.embed.weight"]}
    }
    writer.on_save_checkpoint = lambda _, __, checkpoint: checkpoint.update(entries, _ema_state_dict_ready=ready)
    saver = ModelCheckpoint(tmp_path, "old", every_n_train_steps=2)
    fit(engine, Net(4), [writer, saver], max_steps=2, enable_checkpointing=True)
    model = Net(4)
    fit(engine, model, [lb.EMA(0.5)], ckpt_path=tmp_path / "old.ckpt")
    assert_close(model.seen["validate"][-1], plain.train(4, start=0 if ready else 2).output(averaged=True))
