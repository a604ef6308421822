"""All callbacks at once, in any order, equal the plain loop."""

import pickle
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.plugin import on_ranks
from tests.support.releases import obstacle_to
from tests.support.running import (
    ENGINES,
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    full_weights,
    leftovers,
    on_engines,
)

STEPS = 8


def all_callbacks(windows, order):
    callbacks = [
        lb.EMA(0.5),
        lb.GradientClip(),
        lb.LayerFreezer(windows),
        lb.UnusedParameters(action="raise"),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1),
        lb.StepTimer(),
    ]
    random.Random(order).shuffle(callbacks)
    return callbacks


def check(engine, folder, *, nans, spikes, windows, order, accumulate=1, resume_at=None, **trainer_options):
    faults = {step * accumulate: SPIKE for step in spikes} | {step * accumulate: NAN for step in nans}

    def run(steps, *more, **options):
        model, callbacks = FaultyNet(STEPS * accumulate, faults=faults), all_callbacks(windows, order)
        options |= {"max_steps": steps, "accumulate_grad_batches": accumulate, "val_check_interval": accumulate}
        trainer = fit(engine, model, [*callbacks, *more], **options, **trainer_options)
        assert not leftovers(trainer)
        assert len(pickle.dumps(callbacks)) < 100_000
        return trainer

    if resume_at:
        run(resume_at, ModelCheckpoint(folder, "stop", every_n_train_steps=resume_at), enable_checkpointing=True)
    trainer = run(STEPS, ckpt_path=resume_at and folder / "stop.ckpt")
    expected = plain_recovery.train(
        STEPS,
        frozen=lambda step: [name for name, (first, last) in windows.items() if first <= step <= last],
        skipped=nans,
        rolled_back=set(spikes) - set(nans),
        resumed_at=resume_at,
        clip=True,
        accumulate=accumulate,
    )
    assert_close(full_weights(trainer), expected.weights)
    assert_close(trainer.lightning_module.seen["validate"][-1], expected.output(averaged=True))


@on_engines()
@pytest.mark.every_engine
def test_in_shuffled_orders(engine, tmp_path):
    windows = {"net.blocks.0": [0, 3], "net.tokens": [3, 5]}
    check(engine, tmp_path, nans=[1], spikes=[5], windows=windows, order=ENGINES.index(engine))


steps = st.integers(0, STEPS - 1)
window = st.lists(steps, min_size=2, max_size=2).map(sorted)


@settings(max_examples=16, phases=[Phase.generate])
@given(
    engine=st.sampled_from([engine for engine in ENGINES[1:] if not obstacle_to(engine)]),
    nans=st.sets(steps, max_size=2),
    spikes=st.sets(steps, max_size=3),
    windows=st.dictionaries(
        st.sampled_from(["net.blocks.0", "net.tokens", "net.blocks.1.up.bias"]), window, min_size=1
    ),
    order=st.integers(0, 999),
    accumulate=st.integers(1, 2),
    resume_at=st.none() | st.integers(1, STEPS - 1),
)
@pytest.mark.slow
def test_with_any_faults_windows_accumulation_and_resume_point(engine, **scenario):
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(2, check, engine, Path(folder), **scenario)


@on_engines(*ENGINES[1:])
def test_an_ordinary_step_and_a_snapshot_need_one_collective(engine, tmp_path):
    def by_step(callbacks):
        seen = []
        fit(engine, FaultyNet(5), [*callbacks, at("on_train_batch_end", lambda *_: seen.append(collectives_so_far()))])
        return seen[4] - seen[2]

    frozen = {"net.tokens.shift": -1}
    assert (
        by_step([*all_callbacks(frozen, 0), lb.Preemption(tmp_path), lb.Watchdog()]) - by_step([])
        == 2 * collectives_added_to_a_step()
    )
