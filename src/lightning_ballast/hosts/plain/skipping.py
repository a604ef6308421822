"""Takes a `Loop` past a step, by not giving the user's code that step's batches."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_ballast.core.skipping import SkippedBatch, Skipping
from lightning_ballast.hosts.plain.host import LoopHost
from lightning_ballast.hosts.plain.resuming import LoopResuming


class LoopSkipping(Skipping):
    """It can skip a step whose first batch is fetched before `loop.step()`."""

    def __init__(self, host: LoopHost, place: LoopResuming) -> None:
        super().__init__()
        self._host, self._place = host, place
        self.batches_in_a_step = 1
        """As the running call groups them."""
        self._is_due = False
        """It stays set if a stream has ended instead, since the next epoch then begins with that step."""

    @property
    @override
    def batches_of_the_next_step(self) -> int:
        return int(min(self.batches_in_a_step, self._host.epoch_length - self._place.batches))

    def skip_if_due(self, fetch: Callable[[], Any]) -> bool:
        """Tells whether it has. Call it before each fetch. It lets the `StopIteration` of `fetch` through."""
        host, skipper = self._host, self.skipper
        if skipper is None or host.in_step or self._place.has_unstepped_batches:
            return False
        if not (count := self.batches_of_the_next_step):
            return False
        self._is_due = self._is_due or skipper.skips_the_next_step()
        skipped: list[SkippedBatch] = []
        try:
            while self._is_due and len(skipped) < count:
                skipped.append(self.drop_a_batch(fetch, host.step if host.epoch is None else self._place.batches))
        except StopIteration:
            self._count_a_step(skipped)
            raise
        self._count_a_step(skipped)
        return bool(skipped)

    def _count_a_step(self, skipped: list[SkippedBatch]) -> None:
        if skipped and self.skipper is not None:
            self.skipper.note_a_skip(self._host.step, skipped)
            self._host.step += 1
            self._place.count_batches_as_used()
            self._is_due = False
