"""Kills, preemption and long runs. `ci/endurance` runs the long versions."""

import os
import random
import signal

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_ballast as lb
from tests.support.killing import MOMENTS, check_kills
from tests.support.models import Ramp, filled
from tests.support.running import assert_close, at, fit, from_all_ranks, full_weights, on_engines
from tests.support.soak import soak


@pytest.mark.parametrize(("engine", "moment"), [("ddp", MOMENTS[0]), ("fsdp2", MOMENTS[2]), ("zero3", MOMENTS[3])])
def test_a_killed_rank_costs_nothing_but_time(engine, moment, tmp_path):
    check_kills(engine, tmp_path, [(random.Random(engine).randrange(4, 11, 2), moment, 1)])


@pytest.mark.parametrize("error", [SIGTERMException, KeyError])
@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_checkpoint_of_an_interrupted_validation_holds_the_live_weights(engine, error, tmp_path):
    def interrupt(trainer, module):
        if error is KeyError:
            raise KeyError
        os.kill(os.getpid(), signal.SIGTERM)

    saver = ModelCheckpoint(tmp_path, "stopped", save_on_exception=True, every_n_epochs=9)
    callbacks = [lb.EMA(0.5), at("on_validation_batch_start", interrupt), saver]
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(error):
        fit(engine, Ramp(), callbacks, val_check_interval=2, enable_checkpointing=True)
    signal.signal(signal.SIGTERM, handler)
    from_all_ranks(None)
    model = Ramp()
    trainer = fit(engine, model, [lb.EMA(0.5)], ckpt_path=tmp_path / "stopped.ckpt")
    assert_close(model.seen["train"][0], filled(4 - len(model.seen["train"])), 0)
    assert_close([full_weights(trainer)["body.w"], model.seen["validate"][-1]], [filled(4), filled(3.0625)], 0)


@on_engines("ddp", "fsdp2")
def test_nothing_piles_up(engine):
    _, (objects, tensors, _), (later_objects, later_tensors, _) = soak(engine, 90, 30)
    assert later_tensors <= tensors
    assert later_objects < objects + 15  # fewer than one in every other step
