"""The usual routes from a run to a model give the weights that earned the score."""

import pickle

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import plain
from tests.support.models import VOCABULARY, Net, Ramp, filled
from tests.support.running import (
    assert_close,
    at,
    fit,
    full_weights,
    leftovers,
    logged_messages,
    on_engines,
    saved_average,
)


@on_engines("single", "ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
def test_a_weights_only_checkpoint_holds_the_average_that_ranked_it(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "best", monitor="score", mode="min", save_weights_only=True)
    during = at("on_validation_batch_end", lambda trainer, _: trainer.save_checkpoint(tmp_path / "during.ckpt", True))
    model, callbacks = Ramp(), [lb.EMA(0.5), saver, during]
    options = {"enable_checkpointing": True, "val_check_interval": 2, "sharded_checkpoint": engine == "fsdp2"}
    trainer = fit(engine, model, callbacks, **options)
    trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only=True)
    assert saver.best_model_score == 1.25
    for name, value in (("best", 1.25), ("during", 3.0625), ("after", 3.0625)):
        assert_close(lb.load_averaged(path := tmp_path / f"{name}.ckpt"), {"body.w": filled(value)}, 0)
        if path.is_file():
            assert_close(Ramp.load_from_checkpoint(path).body.w.data, filled(value), 0)
    assert_close(model.seen["train"], [filled(step) for step in range(4)], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert lb.latest_checkpoint(tmp_path) is None and not leftovers(trainer)


def test_such_a_checkpoint_is_tested_inspected_and_exported(tmp_path, capsys):
    trainer = fit("single", model := Ramp(), [lb.EMA(0.5, weights_only="average")])
    trainer.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=True)
    trainer.save_checkpoint(tmp_path / "full.ckpt")
    assert_close(Ramp.load_from_checkpoint(tmp_path / "full.ckpt").body.w.data, filled(4), 0)
    trainer.test(model, ckpt_path=path)
    assert_close(model.seen["test"], [filled(3.0625)], 0)
    assert main(["inspect", str(path)]) == 0
    assert "the average of EMA" in capsys.readouterr().out
    written = lb.save_averaged(path, tmp_path / "a.safetensors", module="body", dtype=torch.float16)
    assert (written.tensors, written.step) == (1, 4)
    assert_close(safetensors.torch.load_file(tmp_path / "a.safetensors"), {"w": filled(3.0625)}, 0)


@pytest.mark.parametrize(
    ("first", "second", "value"),
    [({}, {}, 3.0625), ({"weights_only": "live"}, {}, 4), ({}, {"weights_only": "average"}, 3.66796875)],
    ids=["by-default", "live", "the-other"],
)
def test_what_a_weights_only_checkpoint_holds_beside_a_second_average(first, second, value, tmp_path):
    callbacks = [lb.EMA(0.5, **first), lb.EMA(0.25, name="other", evaluate=False, **second)]
    with logged_messages() as messages:
        fit("single", Ramp(), callbacks).save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert_close(Ramp.load_from_checkpoint(tmp_path / "a.ckpt").body.w.data, filled(value), 0)
    assert not messages


def test_only_one_average_fits_a_weights_only_checkpoint():
    callbacks = [lb.EMA(weights_only="average"), lb.EMA(name="slow", evaluate=False, weights_only="average")]
    with pytest.raises(lb.ConfigurationError, match="Give it to one of them"):
        fit("single", Ramp(), callbacks)


def test_a_trainer_that_has_run_still_pickles_and_saves(tmp_path):
    trainer = pickle.loads(pickle.dumps(fit("single", Ramp(), [lb.EMA(0.5)])))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert_close(lb.load_averaged(tmp_path / "a.ckpt"), {"body.w": filled(3.0625)}, 0)


@on_engines("single", "fsdp1", "zero3")
def test_include_averages_one_part(engine):
    model, ema = Net(3), lb.EMA(0.5, include="net.blocks.1", exclude="*.bias")
    fit(engine, model, [ema])
    expected = plain.train(3)
    averaged = {f"net.blocks.1.{name}" for name in ("gain", "up.weight", "down.weight")}
    assert_close(saved_average(ema), {name: expected.average[name] for name in averaged})
    expected.model.load_state_dict({name: expected.average[name] for name in averaged}, strict=False)
    assert_close(model.seen["validate"][-1], expected.output(averaged=False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "net.block"}, "`include` names 'net.block'.*Did you mean"),
        ({"include": "net.blocks.0", "exclude": "net.blocks"}, "nothing to average: `include="),
    ],
)
def test_an_include_that_selects_nothing_is_refused(options, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        fit("single", Net(), [lb.EMA(**options)])


def compiled():
    model = Net(3)
    model.net.blocks[0] = torch.compile(model.net.blocks[0], backend="eager")
    return model


def test_the_average_loads_into_a_module_with_a_compiled_part(tmp_path):
    fit("single", trained := compiled(), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "a.ckpt")
    for model in (trained, compiled(), torch.compile(Net(), backend="eager")):
        lb.load_averaged(tmp_path / "a.ckpt", into=model)
        assert_close(model.eval().net(torch.arange(VOCABULARY)), trained.seen["validate"][-1], 0)
        assert model.net.tokens.forwards == 3


@on_engines("fsdp1", "fsdp2", "zero3")
def test_the_average_loads_into_the_sharded_module_that_trained(engine, tmp_path):
    trainer = fit(engine, model := Net(3), [lb.EMA(0.5)], sharded_checkpoint=True)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    lb.load_averaged(tmp_path / "a.ckpt", into=model)
    weights, expected = full_weights(trainer), plain.train(3).average
    assert_close(
        {name: weights[name] for name in weights.keys() & expected}, {n: expected[n] for n in weights.keys() & expected}
    )
    assert len(weights.keys() & expected) == 12


def test_a_module_that_does_not_fit_stays_as_it_was(tmp_path):
    fit("single", Net(1), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "a.ckpt")
    model = Net()
    model.net.blocks[1].gain = torch.nn.Parameter(torch.ones(2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for module, message in ((model, "gain has the shape"), (model.net, "does not fit `into`")):
        with pytest.raises(lb.CheckpointError, match=message):
            lb.load_averaged(tmp_path / "a.ckpt", into=module)
    assert_close(model.state_dict(), before, 0)
