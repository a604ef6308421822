"""Counts the Python calls that some callbacks add to an ordinary step. The suite holds Ballast to these counts."""

import gc
import sys
from functools import partial

import lightning_ballast as lb
from ci.measures import models
from ci.measures.fitting import fit, verdict
from lightning_ballast.testing import ENGINES

MOST_CALLS = 500
_COUNTED_STEPS = (2, 3)
"""The lower count stands, since something that an earlier run has left in the process may add calls to a step."""


def the_four():
    return [lb.EMA(), lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback()]


def in_a_step(engine, device, model, callbacks):
    """Calls of Python's functions and of built-in ones, from one batch's transfer to the next one's."""
    counts = dict.fromkeys(_COUNTED_STEPS, 0)

    def note(step, frame, event, argument):
        counts[step] += event in ("call", "c_call")

    def switch(batch, index):
        sys.setprofile(partial(note, model.global_step) if model.global_step in counts else None)
        return batch

    model.on_before_batch_transfer = switch
    model.on_train_batch_start = lambda *_: -1 if model.global_step > max(counts) else None  # This ends the run.
    gc.disable()  # A collection would run the finalizers of earlier runs.
    try:
        fit(engine, device, model, callbacks, units=[models.Half])
    finally:
        sys.setprofile(None)
        gc.enable()
    return min(counts.values())


def added(device, engine, tensors, make_callbacks=the_four, **options):
    def count(callbacks):
        return in_a_step(engine, device, models.in_halves(tensors, **options), callbacks)

    if engine == "tp":  # DTensor's caches are filled by the first run, whose meshes the later ones are compared with.
        count([])
    return count(make_callbacks()) - count([])


def calls(run):
    for engine in filter(run.has, ENGINES):
        few, many = (max(run(added, engine, n, ranks=1 if engine == "single" else None)) for n in (40, 400))
        result = verdict(max(few / MOST_CALLS, many / few / 1.25), 1, f"{few} and {many}")
        yield f"Python calls of the four, 40 and 400 tensors, {engine}", f"{MOST_CALLS}, and a quarter more", result, ""
