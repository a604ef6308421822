"""Spares the suite most of the table of engines by other parameters. `--full` runs all of it."""

import zlib
from collections import Counter

from lightning_ballast.testing import ENGINES
from tests.support.leaving_out import leave_out, parameter_of

_FAMILIES = {"fsdp2": "dtensor", "tp": "dtensor", "zero0": "zero", "zero1": "zero", "zero2": "zero", "zero3": "zero"}


def rotate_engines(config, items):
    """Every case in one process stays, and so does every case of a test that is marked `every_engine`."""
    files = {}
    for item in items:
        engine = _engine(item)
        if engine and not engine.startswith("single") and not item.get_closest_marker("every_engine"):
            files.setdefault(item.path, []).append(item)
    spared = {case for cases in files.values() for case in set(cases) - telling_cases(cases)}
    leave_out(config, items, lambda item: "the engines take turns, unless you pass `--full`" * (item in spared))


def telling_cases(cases):
    """Those of one file that cover the traits of each test, and each engine at least once.

    The choice depends on the cases' names alone, so it is the same in each run.
    """
    cases = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    tests, kept, turns = {}, set(), Counter()
    for case in cases:
        tests.setdefault(case.nodeid.partition("[")[0], []).append(case)
    for traits in map(_traits, tests.values()):
        missing = set().union(*traits.values())
        while missing:
            best = max(traits, key=lambda case: (len(traits[case] & missing), -turns[_engine(case)]))
            kept.add(best)
            turns[_engine(best)] += 1
            missing -= traits[best]
    return kept | {case for engine, case in {_engine(case): case for case in cases}.items() if not turns[engine]}


def _traits(cases):
    """What each case of one test stands for. Whatever its author has picked by hand was picked for a reason."""
    # pytest's own indices number the cases, and not the values of each parameter.
    others = {case: tuple(id(v) for name, v in case.callspec.params.items() if name != "engine") for case in cases}
    engines = set(map(_engine, cases))
    if len(cases) != len(engines) * len(set(others.values())):  # The combinations were picked.
        return {case: {case} for case in cases}
    if not engines >= set(ENGINES) - {"single"}:  # The engines were picked.
        return {case: {_engine(case), others[case]} for case in cases}
    bases = {case: _engine(case).split("-")[0] for case in cases}
    return {case: {_FAMILIES.get(base, base), others[case]} for case, base in bases.items()}


def _engine(case):
    return parameter_of(case, "engine")
