"""Spares the suite most of the table of engines by other parameters. `--full` runs all of it."""

import math
import zlib

from tests.support.leaving_out import leave_out, parameter_of

_FAMILIES = {"fsdp2": "dtensor", "tp": "dtensor", "zero0": "zero", "zero1": "zero", "zero2": "zero", "zero3": "zero"}
_HAND_PICKED = 4
"""A test that names no more engines than this keeps them all."""


def rotate_engines(config, items):
    """Every case in one process stays, and so does every case of a test that is marked `every_engine`."""
    tests = {}
    for item in items:
        engine = parameter_of(item, "engine")
        if engine and not engine.startswith("single") and not item.get_closest_marker("every_engine"):
            tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    spared = {case for cases in tests.values() for case in set(cases) - telling_cases(cases)}
    leave_out(config, items, lambda item: "the engines take turns, unless you pass `--full`" * (item in spared))


def telling_cases(cases):
    """They cover each family of engines, at least half of the engines, and each combination of the other parameters.

    The choice depends on the cases' names alone, so it is the same in each run, and differs from test to test.
    """
    cases = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    engines = {parameter_of(case, "engine") for case in cases}
    enough = min(len(engines), max(_HAND_PICKED, math.ceil(len(engines) / 2)))
    missing, kept, used = set().union(*map(_traits, cases)), set(), set()
    while missing or len(used) < enough:
        best = max(cases, key=lambda case: (len(_traits(case) & missing), parameter_of(case, "engine") not in used))
        kept.add(best)
        used.add(parameter_of(best, "engine"))
        missing -= _traits(best)
    return kept


def _traits(case):
    engine = parameter_of(case, "engine").split("-")[0]
    # pytest's own indices number the cases, and not the values of each parameter.
    others = tuple(id(value) for name, value in case.callspec.params.items() if name != "engine")
    return {_FAMILIES.get(engine, engine), others}
