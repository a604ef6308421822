"""A URL's password or token reaches the store, and nothing else."""

import logging
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support.faulty import NAN, FaultyRamp
from tests.support.models import Ramp, filled
from tests.support.running import assert_close, fit, leftovers, logged_messages
from tests.support.signalling import signalling
from tests.support.store import SECRET, Store

WITH_PASSWORD, WITH_TOKEN = f"store://me:{SECRET}@host/{{}}", f"store://host/{{}}?token={SECRET}"


def files_with_the_secret(store):
    return [name for name in store.find("/") if SECRET.encode() in name.encode() + store.cat_file(name)]


@pytest.mark.parametrize("url", [WITH_PASSWORD, WITH_TOKEN])
def test_a_job_that_stops_and_goes_on_leaves_no_secret_behind(url, store, capsys):
    def run(*more, **options):
        model, posthoc = FaultyRamp(6, faults={1: NAN}), lb.PostHocEMA(url.format("posthoc"), snapshot_every=1)
        callbacks = [posthoc, lb.Preemption(url.format("run")), lb.NonFiniteGuard(), lb.BlackBox(), lb.ExactResume(0)]
        trainer = fit("single", model, [*callbacks, *more], default_root_dir=url.format("logs"), **options)
        assert str(posthoc.folder) == url.format("posthoc") and SECRET not in repr(vars(posthoc))
        return trainer

    with logged_messages() as messages:
        with pytest.raises(lb.Preempted) as stopped:
            run(signalling("on_after_backward", 2))
        start = lb.latest_checkpoint(url.format("run"))
        assert start == stopped.value.checkpoint == url.format("run/preempted-step=3.ckpt")
        run(lb.EMA(0.5), ckpt_path=start).save_checkpoint(last := url.format("last.ckpt"))
        assert main(["export", last, url.format("out.safetensors"), "--sigma-rel", "0.1"]) == 0
        assert (main(["inspect", last]), main(["incidents", url.format("logs")])) == (0, 0)
    assert {name.split("/")[1] for name in store.find("/")} == {
        "posthoc",
        "run",
        "logs",
        "last.ckpt",
        "out.safetensors",
    }
    assert any("***" in message for message in messages)
    assert SECRET not in f"{messages} {capsys.readouterr()} {stopped.value!r}"
    assert files_with_the_secret(store) == []


def test_a_callback_among_the_hyperparameters_is_saved_without_its_secret(tmp_path):
    model, stopper = Ramp(1), lb.Preemption(WITH_PASSWORD.format("run"))
    model.save_hyperparameters({"callbacks": [stopper], "width": 3})
    fit("single", model, [lb.StepTimer()]).save_checkpoint(path := tmp_path / "a.ckpt")
    assert SECRET.encode() not in path.read_bytes() and SECRET in str(model.hparams.callbacks[0].dirpath)
    saved = torch.load(path, weights_only=False)["hyper_parameters"]
    assert (str(saved["callbacks"][0].dirpath), saved["width"]) == ("store://me:***@host/run", 3)


def test_a_saver_goes_on_rotating_and_lightning_says_no_secret(store, caplog):
    url, logger = WITH_PASSWORD.format("run"), logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.INFO, logger.name):
        warnings.simplefilter("always")
        for steps in (2, 4):
            saver = ModelCheckpoint(url, "{step}", every_n_train_steps=1, monitor="step", mode="max", save_top_k=2)
            options = {"enable_checkpointing": True, "max_steps": steps, "ckpt_path": lb.latest_checkpoint(url)}
            trainer = fit("single", Ramp(), [lb.StepTimer(), saver], **options)
    logger.removeHandler(caplog.handler)
    said = f"{caplog.text} {[str(each.message) for each in warned]}"
    assert "path at store://me:***@host/run" in said and "***@host/run exists" in said and SECRET not in said
    assert (store.find("/"), saver.best_model_path) == (["/run/step=3.ckpt", "/run/step=4.ckpt"], f"{url}/step=4.ckpt")
    assert files_with_the_secret(store) == [] and not leftovers(trainer) and not logger.filters


@pytest.mark.parametrize("url", [WITH_PASSWORD, WITH_TOKEN])
def test_no_error_quotes_a_secret(url, store):
    trainer = fit("single", Ramp(1), [lb.EMA(0.5)])
    trainer.save_checkpoint(url.format("a.ckpt"))
    assert_close(lb.load_averaged(url.format("a.ckpt"))["body.w"], filled(0.5), 0)
    Store.refused = "new"
    for fail, message in (
        (lambda: trainer.save_checkpoint(url.format("new.ckpt")), r"The session of \*\*\* is over"),
        (lambda: lb.save_averaged(url.format("a.ckpt"), url.format("new.ckpt")), "Cannot write"),
        (lambda: lb.latest_checkpoint(url.replace(SECRET, f"{SECRET}x").format("run")), "Login with"),
        (lambda: lb.latest_checkpoint(url.replace(SECRET, "***").replace("token=", "").format("run")), "whole URL"),
        (lambda: lb.latest_checkpoint(Path(url.format("run"))), "as a string"),
        (lambda: lb.latest_checkpoint(f"no{url.format('run')}"), "cannot open"),
        (lambda: lb.load_averaged(url.format("missing.ckpt")), "does not exist"),
        (lambda: fit("single", Ramp(), [lb.EMA()], ckpt_path=url.format("missing.ckpt")), "missing.ckpt"),
    ):
        with pytest.raises((lb.BallastError, FileNotFoundError), match=message) as caught:
            fail()
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__)
