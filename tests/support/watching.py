"""Many simulated ranks speak the watchdog's protocol to one real store."""

from functools import partial

from lightning_ballast.callbacks.watchdog.diagnosis import Polls, Report, diagnose
from lightning_ballast.strategy.store import JsonStore


class Counting:
    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


def simulate(store, size, stuck):
    """Returns the requests of a healthy tick and of a poll that all ranks try to open, and the finding."""

    def report(rank):
        is_waiting = rank != stuck
        return Report(5, "data", 9.0, True, "a line of a stack\n" * 150, is_waiting, counts={"0": 7 + is_waiting})

    counting = Counting(JsonStore(store, f"{size} ranks"))
    ranks = [Polls(counting, rank, size, partial(report, rank)) for rank in range(size)]
    for each in ranks:
        each.answer()
    tick = counting.requests
    (opener,) = [each for each in ranks if each.open()]
    finding = diagnose(*opener.collect(seconds=0), set())
    return {"a tick": tick, "a poll": counting.requests - tick}, finding
