"""Keeps views of the model's tensors from step to step."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Made = TypeVar("_Made")


class Lasting(Generic[_Made]):
    """What `make` has built from some shards. It is built anew when any of them has moved to other memory."""

    def __init__(self, make: Callable[[], _Made]) -> None:
        self._make = make
        self._watched: dict[Callable[[], object], None] = {}
        self._last_seen: list[object] | None = None

    def watch(self, whereabouts: Callable[[], object]) -> None:
        """Adds a `Shard.whereabouts`. One that many shards share is asked only once."""
        self._watched[whereabouts] = None
        self._last_seen = None  # What was built does not have the new shard.

    def get(self) -> _Made:
        if (seen := [whereabouts() for whereabouts in self._watched]) != self._last_seen:
            self._made, self._last_seen = self._make(), seen
        return self._made


def never_moves() -> None:
    """The whereabouts of a tensor that stays valid."""
