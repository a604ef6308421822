"""How the ranks find the end of a `ShardedStream`, with no collective in a step."""

import time
import uuid

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.store import JsonStore

_POLL_SECONDS = 0.001


class LongestShard:
    """Tells each rank whether any shard of any rank has so many samples. Make it on all ranks, once for each pass.

    A rank that has such a shard only posts that in the store. Only one whose shards have all ended asks the others.
    """

    def __init__(self, group: Group) -> None:
        name = group.gather_objects(uuid.uuid4().hex)[0]
        self._store = JsonStore.of(group, f"shards/{name}") if group.size > 1 else None
        self._group, self._posted, self._known = group, (0, False), 0
        self._unended = [(group.rank - step) % group.size for step in range(1, group.size)]
        """The other ranks that may have a longer one. Each rank asks another first, which spreads the waiting."""

    def up_to(self, wanted: int, own: int, is_final: bool) -> int:
        """The length of the longest shard, if that is less than `wanted`. `own` may be less only if it `is_final`."""
        self._known = max(self._known, own)
        if (store := self._store) is not None:
            if (own, is_final) != self._posted:
                self._posted = own, is_final
                store.post(str(self._group.rank), self._posted)
            self._ask_the_others(store, wanted)
        return min(self._known, wanted)

    def _ask_the_others(self, store: JsonStore, wanted: int) -> None:
        deadline = time.monotonic() + store.timeout
        while self._known < wanted and self._unended:
            theirs, is_final = store.read(str(self._unended[-1])) or (0, False)
            self._known = max(self._known, theirs)
            if is_final:
                self._unended.pop()
            elif time.monotonic() > deadline:
                raise UnsupportedError(
                    f"Rank {self._group.rank} has waited {store.timeout:.0f} seconds for rank {self._unended[-1]} to "
                    "read its shards. Look in its log for what holds it up."
                )
            elif theirs < wanted:
                time.sleep(_POLL_SECONDS)
