"""Counts the Python calls that some callbacks add to an ordinary step. The suite holds Ballast to these counts."""

import gc
import sys

import lightning_ballast as lb
from ci.measures import models
from ci.measures.fitting import fit, verdict
from lightning_ballast.testing import ENGINES

MOST_CALLS = 500
_COUNTED_STEP = 2


def the_four():
    return [lb.EMA(), lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback()]


def in_a_step(engine, device, model, callbacks):
    """Calls of Python's functions and of built-in ones, from one batch's transfer to the next one's."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    def switch(batch, index):
        if model.global_step < _COUNTED_STEP:
            _forget_deepspeeds_debug_names()
        sys.setprofile(note if model.global_step == _COUNTED_STEP else None)
        return batch

    model.on_before_batch_transfer = switch
    model.on_train_batch_start = lambda *_: -1 if model.global_step > _COUNTED_STEP else None  # This ends the run.
    gc.disable()  # A collection would run the finalizers of earlier runs.
    try:
        fit(engine, device, model, callbacks, units=[models.Half])
    finally:
        sys.setprofile(None)
        gc.enable()
    return count


def _forget_deepspeeds_debug_names():
    """ZeRO-3 makes four more calls a tensor while it has them, and any earlier engine's finalizer may clear them."""
    if debug := sys.modules.get("deepspeed.utils.debug"):
        debug.debug_clear_module_and_param_names()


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
