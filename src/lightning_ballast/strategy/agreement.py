"""Lets the ranks change a setting together, with no collective in the rounds in which none of them wants to."""

import itertools
import time
import uuid

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.store import JsonStore

_POLL_SECONDS = 0.001


class Agreement:
    """In each round, every rank posts its wish in the store and goes on. Only a rank that wants a change waits.

    It waits until all have asked for the same change, or one has passed that round with another wish. So either all
    ranks make a change or none does, however late one of them is. Make it on all ranks.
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
