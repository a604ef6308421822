"""Finds out whether all ranks have come to one place after a failure, when a collective could hang."""

import time
import uuid
from contextlib import suppress

from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.store import JsonStore

_POLL_SECONDS = 0.05


def all_present(group: Group, purpose: str, seconds: float) -> bool:
    """Whether every rank calls this for the same purpose in that time. No rank hears True unless all do."""
    if not group.has_peers():
        return True
    with suppress(RuntimeError):  # The store's host is gone.
        return _attend(JsonStore.on_the_main_connection(f"roll-call/{purpose}"), group, time.monotonic() + seconds)
    return False


def _attend(store: JsonStore, group: Group, deadline: float) -> bool:
    """torchrun's store outlives a restart, so rank 0 gives each call a new name, and alone declares it complete."""
    if group.rank == 0:
        store.post("newest", uuid.uuid4().hex)
    joined = None
    while True:
        newest = store.read("newest")
        if newest not in (None, joined) and store.read(f"{newest}/verdict") is None:
            joined = newest
            store.count(f"{joined}/present", 1)
        is_late = time.monotonic() > deadline
        if joined is not None:
            is_complete = group.rank == 0 and store.count(f"{joined}/present") == group.size
            if is_complete or is_late:  # The first verdict stands, so no one counts on a rank that has given up.
                store.replace(f"{joined}/verdict", None, is_complete)
            if (verdict := store.read(f"{joined}/verdict")) is not None:
                return verdict
        if is_late:
            return False
        time.sleep(_POLL_SECONDS)
