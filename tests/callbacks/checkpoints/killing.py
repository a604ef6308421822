"""Kills a rank at seeded moments of the saves of `Checkpoints`, and compares the restart with an undisturbed run."""

import itertools
import random
import sys
from contextlib import ExitStack, nullcontext

import pytest

import lightning_ballast as lb
from lightning_ballast.callbacks.checkpoints import saver, series
from lightning_ballast.checkpoint.publishing import Draft
from lightning_ballast.checkpoint.staged_save import StagedSave
from lightning_ballast.core import attempts
from lightning_ballast.core.heartbeat import FILE
from lightning_ballast.locations import entries, locate
from lightning_ballast.patching import intercepted
from lightning_ballast.testing import RankFailure
from tests.callbacks.checkpoints.running import quick_heartbeats, saved_steps
from tests.support import shuffled
from tests.support.killing import die
from tests.support.plugin import on_ranks
from tests.support.running import assert_same, fit, from_all_ranks, full_weights, rank

MOMENTS = {
    "staging": (saver.Saver, "_begin"),
    "write": (StagedSave, "write"),
    "swap": (Draft, "publish"),
    "deletion": (series, "remove_checkpoint"),
}
STEPS_A_KILL = 3


def dying_inside(moment, fraction):
    """Counts the calls inside that work, and the second time dies at this fraction of them."""
    lengths = []

    def watch(work, *args, **kwargs):
        calls = itertools.count()
        fatal = int(fraction * lengths[0]) if lengths else None
        sys.setprofile(lambda *_: next(calls) == fatal and die())
        try:
            return work(*args, **kwargs)
        finally:
            sys.setprofile(None)
            die() if lengths else lengths.append(next(calls))

    return intercepted(*MOMENTS[moment], watch)


def run(engine, folder, steps, bucket=None, kill=None):
    """With `keep=1`, any save or removal that is not safe loses the run."""
    with ExitStack() as blocks:
        blocks.enter_context(quick_heartbeats())
        blocks.enter_context(nullcontext() if bucket is None else bucket.reachable())
        if kill is not None and kill[0] == rank():
            blocks.enter_context(dying_inside(*kill[1:]))
        model, ema = shuffled.Job(size=4), lb.EMA(0.5)
        savers = [] if folder is None else [lb.Checkpoints(folder, every_n_steps=1, keep=1)]
        options = {"max_epochs": -1, "max_steps": steps, "use_distributed_sampler": True}
        trainer = fit(engine, model, [lb.ExactResume(0), ema, *savers], **options)
        if folder is not None:
            assert saved_steps(folder) == [steps]
            others = {each.name for each in entries(locate(folder)) if not each.name.endswith(".ckpt")}
            assert others == {FILE, attempts.FOLDER}
        average = from_all_ranks(ema.state_dict()["average"]["tensors"])[0]
        return model.history, [full_weights(trainer), average]


def check_kills(engine, folder, moments, *, bucket=None, seed=0):
    """`folder` may lie in the `bucket`. It returns the kills, each as its rank, its moment and how far into that."""
    chance, steps, ranks = random.Random(f"{engine}{seed}"), STEPS_A_KILL * len(moments) + 2, 2 - (engine == "single")
    # Rank 0 alone swaps and removes.
    kills = [(chance.randrange(ranks) * (each in ("staging", "write")), each, chance.random()) for each in moments]
    history, expected = on_ranks(ranks, run, engine, None, steps)[0]
    for kill in kills:
        with pytest.raises(RankFailure, match=f"rank {kill[0]} died with exit code -9"):
            on_ranks(ranks, run, engine, folder, steps, bucket, kill)
    resumed, result = on_ranks(ranks, run, engine, folder, steps, bucket)[0]
    assert 0 < len(resumed) < steps, "The restart has begun from step 0."
    assert resumed == history[-len(resumed) :]
    assert_same(result, expected, 0)
    return kills
