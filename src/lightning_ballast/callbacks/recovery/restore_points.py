"""Two snapshots: the one to go back to, and a newer one that has yet to prove healthy."""

from collections.abc import Callable
from contextlib import nullcontext

from lightning_ballast.callbacks.recovery.snapshot import Snapshot
from lightning_ballast.callbacks.recovery.vaults import FileVault, Vault
from lightning_ballast.core.training_state import TrainingState


class RestorePoints:
    def __init__(self, state: TrainingState, make_vault: Callable[[], Vault], confirm_steps: int, step: int) -> None:
        self.state, self._confirm_steps = state, confirm_steps
        self._spare = make_vault()
        self.confirmed = self._take(make_vault(), step)
        self._pending: Snapshot | None = None
        self._healthy_steps = 0

    def advance(self, step: int, *, snapshot_is_due: bool) -> bool:
        """Call after each healthy step. Tells whether there is a new restore point."""
        self._healthy_steps += 1
        confirmed = self._confirm()
        # One that is still pending is not overwritten, or a long confirmation would never end.
        if snapshot_is_due and self._pending is None:
            self._pending, self._healthy_steps = self._take(self._spare, step), 0
        return self._confirm() or confirmed

    def fence(self) -> None:
        """Call before the weights next change."""
        self.confirmed.vault.fence()
        self._spare.fence()

    def go_back(self) -> None:
        self.fence()
        self._pending = None
        self.confirmed.restore()

    def close(self) -> None:
        self._spare.close()
        self.confirmed.vault.close()

    def _confirm(self) -> bool:
        if self._pending is None or self._healthy_steps < self._confirm_steps:
            return False
        self._spare, self.confirmed, self._pending = self.confirmed.vault, self._pending, None
        return True

    def _take(self, vault: Vault, step: int) -> Snapshot:
        # One node's disk may fill up alone.
        with self.state.adapter.group.failing_together() if isinstance(vault, FileVault) else nullcontext():
            return Snapshot(self.state, vault, step)
