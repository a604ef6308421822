"""Two snapshots: the one to go back to, and a newer one that has yet to prove healthy."""

from collections.abc import Callable
from contextlib import nullcontext

from lightning_ballast.callbacks.recovery.coverage import Coverage
from lightning_ballast.core import Host, Step
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.errors import StorageError
from lightning_ballast.signals import uninterrupted
from lightning_ballast.state import TrainingState
from lightning_ballast.state.snapshot import FileStore, MemoryStore, Share, Snapshot, Store
from lightning_ballast.strategy import Adapter


class RestorePoints:
    def __init__(
        self, adapter: Adapter, coverage: Coverage, make_store: Callable[[], Store], confirm_steps: int, host: Host
    ) -> None:
        self._adapter, self._coverage = adapter, coverage
        self._make_store, self._confirm_steps = make_store, confirm_steps
        self._host, self._spare = host, make_store()
        self._share: Share | None = None
        self.confirmed = self._take(coverage.everything(), make_store(), host.step)
        self._pending: Snapshot | None = None
        self._additions: list[Snapshot] = []
        """Copies of what has joined the coverage since the restore point was taken."""
        self._additions_before_pending = self._healthy_steps = self._steps = 0

    def before_update(self, step: Step) -> None:
        self._add(self._coverage.about_to_change(step))

    def advance(self, step: int, *, snapshot_is_due: bool) -> bool:
        """Call after each healthy step. Tells whether there is a new restore point."""
        self._healthy_steps += 1
        self._steps += 1
        if snapshot_is_due or self._steps.bit_count() == 1:  # Most such writes begin with the run.
            self._add(self._coverage.found_changed())
        if self._pending is None and not snapshot_is_due:
            return False
        confirmed = self._confirm()
        # One that is still pending is not overwritten, or a long confirmation would never end.
        if snapshot_is_due and self._pending is None:
            self._pending = self._take_if_it_fits(self._coverage.everything(), self._spare, step)
            self._healthy_steps, self._additions_before_pending = 0, len(self._additions)
        return self._confirm() or confirmed

    def next_size(self) -> int:
        """The bytes that a snapshot would now take on this rank."""
        state = self._coverage.everything()
        self._share = Share(state, state.look(), self._adapter.group)
        return self._share.nbytes

    def go_back(self) -> None:
        self._pending = None
        with uninterrupted():
            for snapshot in (self.confirmed, *self._additions):
                snapshot.restore()

    def close(self) -> None:
        for store in self._stores():
            store.close()

    def _stores(self) -> list[Store]:
        return [self._spare, self.confirmed.store, *(addition.store for addition in self._additions)]

    def _add(self, state: TrainingState | None) -> None:
        if state is not None:
            step = self.confirmed.step
            # The restore point would be incomplete without it, so it cannot wait for the disk.
            addition = self._take_if_it_fits(state, self._make_store(), step) or self._take(state, MemoryStore(), step)
            self._additions.append(addition)

    def _confirm(self) -> bool:
        if self._pending is None or self._healthy_steps < self._confirm_steps:
            return False
        self._spare, self.confirmed, self._pending = self.confirmed.store, self._pending, None
        for _ in range(self._additions_before_pending):
            self._additions.pop(0).store.close()
        return True

    def _take_if_it_fits(self, state: TrainingState, store: Store, step: int) -> Snapshot | None:
        """A disk that fills up in mid-run must not end a healthy run."""
        with keeping_records(self._host, "Until then, a rollback goes back further.", StorageError):
            return self._take(state, store, step)
        store.close()
        return None

    def _take(self, state: TrainingState, store: Store, step: int) -> Snapshot:
        # One node's disk may fill up alone.
        with self._adapter.group.failing_together() if isinstance(store, FileStore) else nullcontext():
            snapshot = Snapshot(state, self._adapter, store, step, self._share)
        self._share = snapshot.share
        return snapshot
