"""Kills one rank of a run, restarts from the last whole checkpoint, and compares with a run that was left alone."""

import os
import signal

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.testing import RankFailure
from tests.support.faulty import NAN, FaultyNet
from tests.support.plugin import on_ranks
from tests.support.running import assert_same, at, fit, from_all_ranks, full_weights, rank

STEPS = 12
MOMENTS = ("on_before_backward", "on_validation_batch_end", "on_save_checkpoint", "engine has saved")


def run(engine, folder, kill=None):
    def die(trainer, *_):
        if kill is not None and (trainer.global_step, rank()) == (kill[0], kill[2]):
            os.kill(os.getpid(), signal.SIGKILL)

    def die_after_the_engines_save(trainer, module):
        save = trainer.strategy.save_checkpoint
        trainer.strategy.save_checkpoint = lambda *args, **kwargs: (save(*args, **kwargs), die(trainer))

    moment = kill and kill[1]
    killer = at(moment, die) if moment in MOMENTS[:3] else at("on_train_start", die_after_the_engines_save)
    callbacks = [
        lb.EMA(0.8),
        lb.GradientClip(),
        lb.LayerFreezer({"net.blocks.0": [3, 6]}),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(),
    ]
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    options = {"enable_checkpointing": True, "sharded_checkpoint": True, "val_check_interval": 2}
    start = from_all_ranks(lb.latest_checkpoint(folder))[0]
    trainer = fit(engine, FaultyNet(STEPS, faults={5: NAN}), [*callbacks, killer, saver], ckpt_path=start, **options)
    return [full_weights(trainer), from_all_ranks([callback.state_dict() for callback in callbacks])[0]]


def check_kills(engine, folder, kills):
    """`kills` are (step, moment, rank), in the order of their steps. Only an even step validates and saves."""
    expected = on_ranks(2, run, engine, folder / "whole")[0]
    for kill in kills:
        with pytest.raises(RankFailure, match=f"rank {kill[2]} died with exit code -9"):
            on_ranks(2, run, engine, folder / "killed", kill)
    assert_same(on_ranks(2, run, engine, folder / "killed")[0], expected, 0)
