"""Many simulated ranks speak the watchdog's protocol to one real store."""

from functools import partial

from lightning_ballast.callbacks.watchdog.diagnosis import Report, diagnose
from lightning_ballast.callbacks.watchdog.inquiries import Inquiries
from lightning_ballast.strategy.noticeboard import Noticeboard


class Counting:
    def __init__(self, board):
        self.board, self.requests = board, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.board, name)


def simulate(store, size, stuck):
    """Returns the requests of a healthy tick and of an inquiry that all ranks try to open, and the finding."""

    def report(rank):
        is_waiting = rank != stuck
        return Report(5, "data", 9.0, True, "a line of a stack\n" * 150, is_waiting, counts={"0": 7 + is_waiting})

    board = Counting(Noticeboard(store, f"{size} ranks"))
    ranks = [Inquiries(board, rank, size, partial(report, rank)) for rank in range(size)]
    for each in ranks:
        each.answer()
    tick = board.requests
    (opener,) = [each for each in ranks if each.open()]
    finding = diagnose(*opener.collect(seconds=0), set())
    return {"a tick": tick, "an inquiry": board.requests - tick}, finding
