"""Kills one rank of a run, restarts from the last whole checkpoint, and compares with a run that was left alone."""

import itertools
import os
import resource
import signal
import sys

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.locations import Url
from lightning_ballast.testing import RankFailure
from tests.support.everything import ShuffledNet, every_callback
from tests.support.faulty import NAN
from tests.support.plugin import on_ranks
from tests.support.running import assert_same, at, fit, from_all_ranks, full_weights, rank

STEPS = 12
IN_A_STEP, IN_VALIDATION, BEFORE_A_SAVE = "on_before_backward", "on_validation_batch_end", "on_save_checkpoint"
IN_A_WRITE, AFTER_THE_ENGINES_SAVE = "in a write", "after the engine's save"
MOMENTS = (IN_A_STEP, IN_VALIDATION, BEFORE_A_SAVE, IN_A_WRITE, AFTER_THE_ENGINES_SAVE)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_the_next_write():
    """The kernel ends the process, as suddenly as with SIGKILL, when a file reaches this size."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))


def die_at_a_change(moment):
    """From now on, this process counts its changes to disks and stores, and is killed before that one."""
    changes = itertools.count()

    def count():
        if next(changes) == moment:
            die()

    def audit(event, arguments):
        is_a_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_a_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlopen"):
            count()

    def counted(request):
        return lambda *args, **kwargs: count() or request(*args, **kwargs)

    sys.addaudithook(audit)
    Url._write, Url.unlink, Url.replace = map(counted, (Url._write, Url.unlink, Url.replace))


def killer(step, moment, victim):
    def if_due(trainer, action):
        if (trainer.global_step, rank()) == (step, victim):
            action()

    def wrap_the_engines_save(trainer, module):
        save = trainer.strategy.save_checkpoint

        def save_and_die(*args, **kwargs):
            if moment == IN_A_WRITE:
                if_due(trainer, die_in_the_next_write)
            save(*args, **kwargs)
            if_due(trainer, die)

        trainer.strategy.save_checkpoint = save_and_die

    if moment in (IN_A_WRITE, AFTER_THE_ENGINES_SAVE):
        return at("on_train_start", wrap_the_engines_save)
    return at(moment, lambda trainer, _: if_due(trainer, die))


def run(engine, folder, *kills):
    callbacks = every_callback(freeze=[3, 6], rollback={}, posthoc={"folder": folder / "posthoc", "snapshot_every": 3})
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    options = {"enable_checkpointing": True, "sharded_checkpoint": True, "val_check_interval": 2}
    options |= {"max_epochs": 2, "use_distributed_sampler": True}
    start = from_all_ranks(lb.latest_checkpoint(folder))[0]
    others = [lb.ExactResume(0), *(killer(*kill) for kill in kills), saver]
    model = ShuffledNet(STEPS // 2, faults={5: NAN})
    trainer = fit(engine, model, [*callbacks, *others], ckpt_path=start, **options)
    # The state of PostHocEMA has a random id, so what it rebuilds stands for it.
    states = [callback.state_dict() for callback in callbacks if not isinstance(callback, lb.PostHocEMA)]
    rebuilt = lb.load_averaged(folder / f"step={STEPS}.ckpt", sigma_rel=0.075)
    return [full_weights(trainer), from_all_ranks(states)[0], rebuilt]


def check_kills(engine, folder, kills):
    """`kills` are (step, moment, rank), in the order of their steps. Only an even step validates and saves."""
    expected = on_ranks(2, run, engine, folder / "whole")[0]
    for step, moment, victim in kills:
        cause = signal.SIGXFSZ if moment == IN_A_WRITE else signal.SIGKILL
        with pytest.raises(RankFailure, match=f"rank {victim} died with exit code -{cause:d}"):
            on_ranks(2, run, engine, folder / "killed", (step, moment, victim))
    assert_same(on_ranks(2, run, engine, folder / "killed")[0], expected, 0)
