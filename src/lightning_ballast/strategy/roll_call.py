"""Finds out whether all ranks have come to one place after a failure, when a collective could hang."""

import time
import uuid
from contextlib import suppress

from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.noticeboard import Noticeboard

_POLL_SECONDS = 0.05


def all_present(group: Group, purpose: str, seconds: float) -> bool:
    """Whether every rank calls this for the same purpose in that time. No rank hears True unless all do."""
    if not group.has_peers():
        return True
    with suppress(RuntimeError):  # The store's host is gone.
        return _attend(Noticeboard.on_the_main_connection(f"roll-call/{purpose}"), group, time.monotonic() + seconds)
    return False


def _attend(board: Noticeboard, group: Group, deadline: float) -> bool:
    """torchrun's store outlives a restart, so rank 0 gives each call a new name, and alone declares it complete."""
    if group.rank == 0:
        board.post("newest", uuid.uuid4().hex)
    joined = None
    while True:
        newest = board.read("newest")
        if newest not in (None, joined) and board.read(f"{newest}/verdict") is None:
            joined = newest
            board.count(f"{joined}/present", 1)
        is_late = time.monotonic() > deadline
        if joined is not None:
            is_complete = group.rank == 0 and board.count(f"{joined}/present") == group.size
            if is_complete or is_late:  # The first verdict stands, so no one counts on a rank that has given up.
                board.replace(f"{joined}/verdict", None, is_complete)
            if (verdict := board.read(f"{joined}/verdict")) is not None:
                return verdict
        if is_late:
            return False
        time.sleep(_POLL_SECONDS)
