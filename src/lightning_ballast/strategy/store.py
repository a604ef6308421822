"""The process group's key-value store, and two ways in which ranks agree through it with no collective."""

import itertools
import json
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.group import Group

_POLL_SECONDS = 0.001
_ROLL_CALL_SECONDS = 0.05


class JsonStore:
    """A part of that store, with values in JSON.

    Each method is one request, and never waits for another rank. It raises `RuntimeError` if the store has gone, and
    may block for good if the store's host has stopped.
    """

    def __init__(self, store: Any, name: str, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._store = dist.PrefixStore(f"ballast/{name}", store)
        self.timeout: float = store.timeout.total_seconds()
        """The process group's, in seconds."""
        self.last_answer_at = self._now()

    @classmethod
    def of(cls, group: Group, name: str, now: Callable[[], float] = time.monotonic) -> "JsonStore":
        if not group.has_peers():
            return cls(dist.HashStore(), name, now)
        store = dist.distributed_c10d._get_default_store()
        # One connection serves one request at a time, and the main thread may hang in one. Old torch cannot clone it.
        return cls(store.clone() if hasattr(store, "clone") else store, name, now)

    @classmethod
    def on_the_main_connection(cls, name: str) -> "JsonStore":
        """Opens it with no new connection, which after a failure would wait long for a host that has gone."""
        return cls(dist.distributed_c10d._get_default_store(), name)

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))
        self.last_answer_at = self._now()

    def read(self, key: str) -> Any:
        """Returns the value, or None where nothing has been posted."""
        return self._swap(key, "", "null")

    def replace(self, key: str, old: Any, new: Any) -> bool:
        """Compares and sets. Of all ranks that try to replace one value that they have read, exactly one succeeds."""
        return self._swap(key, json.dumps(old), json.dumps(new)) == new

    def count(self, key: str, more: int = 0) -> int:
        total = self._store.add(key, more)
        self.last_answer_at = self._now()
        return total

    def _swap(self, key: str, old: str, new: str) -> Any:
        value = self._store.compare_set(key, old, new)
        self.last_answer_at = self._now()
        return json.loads(value)


def store_lives_in_rank_0() -> bool:
    """Whether rank 0's process holds the store, and not torchrun's agent."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


class Agreement:
    """Lets the ranks change a setting together, with no wait in the rounds in which none of them wants to.

    In each round, every rank posts its wish in the store and goes on. One that wants a change waits until all have
    asked for the same, or one has passed that round with another wish. So either all ranks make a change or none does,
    however late one of them is. Make it on all ranks.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._round = group, 0
        name = group.gather_objects(uuid.uuid4().hex)[0]  # The store may hold the notes of earlier runs.
        self._store = JsonStore.of(group, f"agreement/{name}") if group.size > 1 else None

    def keep(self) -> None:
        """This rank wants no change in this round."""
        self._begin_round(None)

    def change(self, wish: str) -> bool:
        """Returns whether all ranks have this wish in this round."""
        store, size = self._store, self._group.size
        self._begin_round(wish)
        if store is None:
            return True
        supporters, ranks = f"{self._round}/{wish}", itertools.cycle(range(size))
        deadline = time.monotonic() + store.timeout
        store.count(supporters, 1)
        while store.count(supporters) < size:
            their_round, their_wish = store.read(f"rank/{next(ranks)}") or (0, None)
            if their_round > self._round or (their_round == self._round and their_wish != wish):
                return store.count(supporters) == size  # It may have agreed and gone on since the last look.
            if time.monotonic() > deadline:
                raise UnsupportedError(
                    f"Rank {self._group.rank} has waited {store.timeout:.0f} seconds for the other ranks to begin "
                    "the next step. Look in their logs for what holds them up."
                )
            time.sleep(_POLL_SECONDS)
        return True

    def _begin_round(self, wish: str | None) -> None:
        self._round += 1
        if self._store is not None:
            self._store.post(f"rank/{self._group.rank}", [self._round, wish])


def all_present(group: Group, purpose: str, seconds: float) -> bool:
    """A roll call, for the time after a failure, when a collective could hang.

    It tells whether every rank calls this for the same purpose in that time. No rank hears True unless all do.
    """
    if not group.has_peers():
        return True
    with suppress(RuntimeError):  # The store's host is gone.
        return _attend(JsonStore.on_the_main_connection(f"roll-call/{purpose}"), group, time.monotonic() + seconds)
    return False


def _attend(store: JsonStore, group: Group, deadline: float) -> bool:
    """Takes part in a call. torchrun's store outlives a restart, so rank 0 names each anew, and alone completes it."""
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
        time.sleep(_ROLL_CALL_SECONDS)
