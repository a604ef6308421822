"""Splits the suite in two, so that the tests in one process can use the time in which the ranks wait."""

from tests.support.leaving_out import device_of, parameter_of
from tests.support.releases import DEVICE

LANES = ("ranks", "alone")
_STARTS_PROCESSES_OR_WATCHES_THE_CLOCK = {"on_ranks", "pool", "Workers", "subprocess", "time"}


def lane_of(item):
    """Only the first lane has several ranks at work, and only it gets the processor whenever it asks."""
    if item.get_closest_marker("slow") or device_of(item) != DEVICE:
        return "ranks"
    if item.get_closest_marker("ranks") and not (parameter_of(item, "engine") or "").startswith("single"):
        return "ranks"
    imported = vars(module) if (module := getattr(item, "module", None)) else ()
    return "alone" if _STARTS_PROCESSES_OR_WATCHES_THE_CLOCK.isdisjoint(imported) else "ranks"


def keep_lane(items, lane):
    items[:] = [item for item in items if lane_of(item) == lane]
