"""The process group's key-value store, through which ranks reach one another with no collective."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_ballast.strategy.group import Group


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
        """For the time after a failure, when a new connection would wait long for a host that has gone."""
        return cls(dist.distributed_c10d._get_default_store(), name)

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))
        self.last_answer_at = self._now()

    def read(self, key: str) -> Any:
        """It gives None where nothing has been posted."""
        return self._swap(key, "", "null")

    def replace(self, key: str, old: Any, new: Any) -> bool:
        """Of all ranks that try to replace one value that they have read, exactly one succeeds."""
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
    """torchrun's agent may hold it instead."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
