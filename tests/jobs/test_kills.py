"""A rank that is killed or interrupted costs nothing but time."""

import os
import random
import signal

import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_ballast as lb
from lightning_ballast.checkpoint import average_state
from lightning_ballast.testing import RankFailure
from tests.support.killing import AFTER_THE_ENGINES_SAVE, IN_A_STEP, IN_A_WRITE, check_kills
from tests.support.leaving_out import usually
from tests.support.models import Ramp, filled
from tests.support.plugin import on_ranks
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    on_engines,
    rank,
    saving_on_exception,
)


@pytest.mark.parametrize(
    ("engine", "moment"),
    usually([("ddp", IN_A_STEP), ("fsdp2", IN_A_WRITE), ("zero3", AFTER_THE_ENGINES_SAVE)], ("fsdp2", IN_A_WRITE)),
)
@pytest.mark.slow
def test_a_killed_rank_costs_nothing_but_time(engine, moment, tmp_path):
    check_kills(engine, tmp_path, [(random.Random(engine).randrange(4, 11, 2), moment, 1)])


@pytest.mark.parametrize("error", [SIGTERMException, KeyError])
@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_checkpoint_of_an_interrupted_validation_holds_the_live_weights(engine, error, tmp_path):
    def interrupt(trainer, module):
        if error is KeyError:
            raise KeyError
        os.kill(os.getpid(), signal.SIGTERM)

    saver = saving_on_exception(tmp_path, "stopped")
    callbacks = [lb.EMA(0.5), at("on_validation_batch_start", interrupt), saver]
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(error):
            fit(engine, Ramp(), callbacks, val_check_interval=2, enable_checkpointing=True)
    finally:
        signal.signal(signal.SIGTERM, handler)
    from_all_ranks(None)
    model = Ramp()
    trainer = fit(engine, model, [lb.EMA(0.5)], ckpt_path=tmp_path / "stopped.ckpt")
    assert_close(model.seen["train"], [filled(2), filled(3)], 0)
    assert_close([full_weights(trainer)["body.w"], model.seen["validate"][-1]], [filled(4), filled(3.0625)], 0)


def fail_alone_and_save(folder):
    def fail(trainer, module):
        if rank() == 0:
            raise KeyError

    average_state.PEER_SECONDS = 0.2  # these ranks are not used again
    saver = saving_on_exception(folder, "stopped")
    callbacks = [lb.EMA(), at("on_validation_batch_start", fail), saver]
    fit("ddp", Ramp(), callbacks, val_check_interval=2, enable_checkpointing=True)


def test_a_rank_that_fails_alone_does_not_wait_for_the_rest_of_the_average(tmp_path):
    with pytest.raises(RankFailure, match=r"(?s)rank 0 raised.*KeyError.*CheckpointError: .*resume from the last one"):
        on_ranks(2, fail_alone_and_save, tmp_path)
    assert not list(tmp_path.iterdir())
