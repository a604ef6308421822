"""The snapshots that `SpikeRollback` goes back to, and what they hold."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from weakref import WeakSet

from torch.optim import Optimizer

from lightning_ballast import log, names
from lightning_ballast.core import Host, Run, Step
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.errors import StorageError, UnsupportedError
from lightning_ballast.signals import uninterrupted
from lightning_ballast.state import ModuleState, OptimizerState, Rewindable, StepHistory, TrainingState, Weights
from lightning_ballast.state.snapshot import FileStore, MemoryStore, Share, Snapshot, SnapshotStore
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.shard import is_plain


class Coverage:
    """Which parts of the state the snapshots hold. A large frozen base is left out for as long as it stays still."""

    def __init__(self, run: Run, excluded: Collection[str]) -> None:
        self._adapter = adapter = run.adapter
        candidates = {
            name: shard
            for name, shard in adapter.weights.items()
            if name not in excluded and name not in adapter.updates.constant
        }
        if odd := [name for name, shard in candidates.items() if shard.trainable and not is_plain(shard.read())]:
            raise UnsupportedError(f"SpikeRollback cannot copy {names.listed(odd)}. Make a weight that trains dense.")
        sizes = {name: shard.layout.numel for name, shard in candidates.items() if is_plain(shard.read())}
        frozen = [name for name in sizes if not candidates[name].trainable and name not in run.flags.switched_off]
        # A frozen part that is no larger than the rest costs little, and may be a teacher that the module updates.
        is_large = 2 * sum(sizes[name] for name in frozen) > sum(sizes.values())
        self._left_out = {name: adapter.parameters[name] for name in frozen if is_large}
        self.weights = sizes.keys() - self._left_out.keys()
        self._sample = Fingerprints.sampling(candidates[name] for name in self._left_out)
        self._known: WeakSet[Optimizer] = WeakSet()
        self._optimizers: dict[str, Rewindable] = {}
        self._add([], adapter.updates.optimizers())
        self._stepping = WeakSet(run.host.optimizers)
        features = [phases for phases in run.phases.values() if isinstance(phases, Rewindable)]
        self._the_rest = {
            "buffer": ModuleState(adapter.module, excluded, adapter.large_buffers),
            **{f"feature {index}": feature for index, feature in enumerate(features)},
            "history": StepHistory(adapter.updates),
        }

    def everything(self) -> TrainingState:
        return TrainingState({"weight": Weights(self._adapter, self.weights), **self._optimizers, **self._the_rest})

    def about_to_change(self, step: Step) -> TrainingState | None:
        """Adds and returns a new optimizer, and weights that the user has thawed, before the step changes them."""
        thawed, optimizers = [name for name, parameter in self._left_out.items() if parameter.requires_grad], []
        if step.optimizer not in self._stepping:
            self._stepping.add(step.optimizer)
            optimizers = [each for each in self._adapter.updates.optimizers() if each not in self._known]
        return self._add(thawed, optimizers)

    def found_changed(self) -> TrainingState | None:
        """Adds and returns the frozen weights that the user's code has written to. Call it on all ranks."""
        if not self._left_out:
            return None
        here = set(self._sample.changed())
        anywhere = self._adapter.group.any([name in here for name in self._left_out])
        if changed := [name for name, flag in zip(self._left_out, anywhere, strict=True) if flag]:
            log.info(f"{names.listed(changed, 3)} are frozen and yet change, so snapshots hold them from now on.")
        return self._add(changed, [])

    def _add(self, weights: list[str], optimizers: list[Optimizer]) -> TrainingState | None:
        """Returns the parts that have joined."""
        if not weights and not optimizers:
            return None
        for name in weights:
            del self._left_out[name]
        self.weights.update(weights)
        self._known.update(optimizers)
        numbered = enumerate(optimizers, len(self._optimizers))
        joined = {f"optimizer {index}": OptimizerState(self._adapter.updates, each) for index, each in numbered}
        self._optimizers |= joined
        return TrainingState({"weight": Weights(self._adapter, weights), **joined})


class RestorePoints:
    """Two snapshots: the one to go back to, and a newer one that has yet to prove healthy."""

    def __init__(
        self,
        adapter: Adapter,
        coverage: Coverage,
        make_store: Callable[[], SnapshotStore],
        confirm_steps: int,
        host: Host,
    ) -> None:
        self._adapter, self._coverage = adapter, coverage
        self._make_store, self._confirm_steps = make_store, confirm_steps
        self._host, self._spare = host, make_store()
        self._share: Share | None = None
        self.confirmed = self._take(coverage.everything(), make_store(), host.step)
        self.pending: Snapshot | None = None
        self._additions: list[Snapshot] = []
        """Copies of what has joined the coverage since the restore point was taken."""
        self._additions_before_pending = self._healthy_steps = self._steps = 0
        self.has_moved_on = False
        """Whether a step has been applied since the start, or since the last rollback."""

    @property
    def newest(self) -> Snapshot:
        return self.pending or self.confirmed

    def before_update(self, step: Step) -> None:
        self._add(self._coverage.about_to_change(step))

    def advance(self, step: int, *, snapshot_is_due: bool, is_sound: Callable[[], bool | None]) -> bool:
        """Counts an applied step, and tells whether there is a new restore point.

        `is_sound` is asked about a snapshot that has lasted `confirm_steps`. None lets that snapshot wait.
        """
        self._healthy_steps += 1
        self._steps += 1
        self.has_moved_on = True
        if snapshot_is_due or self._steps.bit_count() == 1:  # Most such writes begin with the run.
            self._add(self._coverage.found_changed())
        confirmed = self._confirm(is_sound)
        # One that is still pending is not overwritten, or a long confirmation would never end.
        if not snapshot_is_due or self.pending is not None:
            return confirmed
        self.pending = self._take_if_it_fits(self._coverage.everything(), self._spare, step)
        self._healthy_steps, self._additions_before_pending = 0, len(self._additions)
        return self._confirm(is_sound) or confirmed

    @contextmanager
    def showing(self, weights: Collection[str]) -> Iterator[None]:
        """Gives the model those of the restore point's weights for the length of the block. Enter it on all ranks."""
        held = self._coverage.weights.intersection(weights)
        keys = {f"weight/{name}" for name in held}
        with closing(self._make_store()) as store:
            today = self._snapshot_of(TrainingState({"weight": Weights(self._adapter, held)}), store, 0, None)
            try:
                for snapshot in (self.confirmed, *self._additions):
                    snapshot.restore_tensors(keys)
                yield
            finally:
                with uninterrupted():
                    today.restore()

    def next_size(self) -> int:
        """The bytes that a snapshot would now take on this rank."""
        state = self._coverage.everything()
        self._share = Share(state, state.view(), self._adapter.group)
        return self._share.nbytes

    def go_back(self) -> None:
        self.pending, self.has_moved_on = None, False
        with uninterrupted():
            for snapshot in (self.confirmed, *self._additions):
                snapshot.restore()

    def close(self) -> None:
        for store in self._stores():
            store.close()

    def _stores(self) -> list[SnapshotStore]:
        return [self._spare, self.confirmed.store, *(addition.store for addition in self._additions)]

    def _add(self, state: TrainingState | None) -> None:
        if state is not None:
            step = self.confirmed.step
            # The restore point would be incomplete without it, so it cannot wait for the disk.
            addition = self._take_if_it_fits(state, self._make_store(), step) or self._take(state, MemoryStore(), step)
            self._additions.append(addition)

    def _confirm(self, is_sound: Callable[[], bool | None]) -> bool:
        if self.pending is None or self._healthy_steps < self._confirm_steps or (sound := is_sound()) is None:
            return False
        if not sound:
            self.pending = None
            return False
        self._spare, self.confirmed, self.pending = self.confirmed.store, self.pending, None
        for _ in range(self._additions_before_pending):
            self._additions.pop(0).store.close()
        return True

    def _take_if_it_fits(self, state: TrainingState, store: SnapshotStore, step: int) -> Snapshot | None:
        """Takes a snapshot or returns None, since a disk that fills up in mid-run must not end a healthy run."""
        with keeping_records(self._host, "Until then, a rollback goes back further.", StorageError):
            return self._take(state, store, step)
        store.close()
        return None

    def _take(self, state: TrainingState, store: SnapshotStore, step: int) -> Snapshot:
        snapshot = self._snapshot_of(state, store, step, self._share)
        self._share = snapshot.share
        return snapshot

    def _snapshot_of(self, state: TrainingState, store: SnapshotStore, step: int, share: Share | None) -> Snapshot:
        # One node's disk may fill up alone.
        with self._adapter.group.failing_together() if isinstance(store, FileStore) else nullcontext():
            return Snapshot(state, self._adapter, store, step, share)
