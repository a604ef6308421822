"""Splits the suite in two, so that the tests in one process can use the time in which the ranks wait."""

import inspect

from tests.support.leaving_out import device_of, parameter_of
from tests.support.releases import DEVICE

LANES = ("ranks", "alone")
_STARTS_RANKS = {"on_ranks", "pool", "Workers"}


def lane_of(item):
    """Only the first lane has several ranks at work, and only it gets the processor whenever it asks."""
    if item.get_closest_marker("ranks") and not (parameter_of(item, "engine") or "").startswith("single"):
        return "ranks"
    if slow := item.get_closest_marker("slow"):
        return slow.kwargs.get("lane", "ranks")
    if not hasattr(item, "function"):  # It is a doctest.
        return "alone"
    if "time" in vars(item.module):
        return "ranks"
    fixtures = [each.func for definitions in item._fixtureinfo.name2fixturedefs.values() for each in definitions]
    return "alone" if _STARTS_RANKS.isdisjoint(_names_in([item.function, *fixtures])) else "ranks"


def keep_lane(items, lane):
    items[:] = [item for item in items if lane_of(item) == lane]
    if lane == "alone":  # The stand-in is then built by the time that the ranks need it.
        items.sort(key=lambda item: device_of(item) == DEVICE)


def _names_in(functions):
    """The names that these use, and those that the suite's own functions among them use in turn."""
    names = set()
    for function in functions:
        if inspect.isfunction(function) and function.__module__.startswith("tests."):
            codes = [function.__code__]
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                names.update(code.co_names)
                used = filter(inspect.isfunction, map(function.__globals__.get, code.co_names))
                functions += [each for each in used if each not in functions]
    return names
