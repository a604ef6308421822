"""Goes back to a recent healthy state when the loss or the gradient norm spikes."""

import math
import statistics
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.recovery.blame import find_fault
from lightning_ballast.callbacks.recovery.detector import Detector, History
from lightning_ballast.callbacks.recovery.guard import NonFiniteGuard
from lightning_ballast.callbacks.recovery.restore_points import Coverage, RestorePoints
from lightning_ballast.checkpoint.state import check_fields, load_counts
from lightning_ballast.core import Batch, Phases, Readings, Rewindable, Run, Step, Verdict
from lightning_ballast.core.incidents import report_fault, report_incident
from lightning_ballast.core.phases import Fault
from lightning_ballast.errors import ConfigurationError, DivergenceError
from lightning_ballast.rules import Outliers
from lightning_ballast.state.snapshot import FileStore, MemoryStore


class SpikeRollback(SavedCallback):
    """Skips a step that spikes. If the next batches are bad too, all ranks restore a recent snapshot in place.

    Weights, buffers, the optimizers' state, averages and clip histories are rewound. `global_step`, the data, the
    schedulers and the loss scale are not.

    Args:
        max_loss: A mean loss above this causes a rollback at once, from the first step on.
        snapshot_every: The applied steps between two snapshots.
        confirm_steps: The healthy steps after which a snapshot becomes the restore point.
        max_rollbacks: At this many rollbacks to one restore point, all ranks raise `DivergenceError`.
        outliers: The statistical test: "default", an `Outliers` from `lightning_ballast.rules`, or None for none.
        patience: How many spikes in a row are only skipped, as bad batches, before one causes a rollback. With 0,
            each spike causes one.
        lr_factor: Multiplies the learning rate after a rollback. The schedulers do not see that.
        lr_cut_steps: The applied steps for which that factor holds.
        folder: Keep the snapshots on a local disk, and not in host memory.
        exclude: Names or glob patterns of what never changes, and needs no snapshot.

    Raises:
        DivergenceError: During training, when it gives up. The model then holds its last good state.
        StorageError: A snapshot cannot be written to `folder`.
    """

    checkpoint_key = "ballast.SpikeRollback"
    finds_faults = holds_back_updates = True

    def __init__(
        self,
        max_loss: float | None = None,
        *,
        snapshot_every: arguments.Count = 100,
        confirm_steps: arguments.Count = 10,
        max_rollbacks: arguments.Count = 5,
        outliers: Outliers | Literal["default"] | None = "default",
        patience: arguments.Count = 2,
        lr_factor: float = 1.0,
        lr_cut_steps: arguments.Count = 100,
        folder: str | Path | None = None,
        exclude: str | list[str] | tuple[str, ...] = (),
    ) -> None:
        self.max_loss = None if max_loss is None else arguments.number("max_loss", max_loss)
        self.snapshot_every = arguments.whole_number("snapshot_every", snapshot_every, at_least=1)
        self.confirm_steps = arguments.whole_number("confirm_steps", confirm_steps, at_least=0)
        self.max_rollbacks = arguments.whole_number("max_rollbacks", max_rollbacks, at_least=1)
        if not (outliers is None or outliers == "default" or isinstance(outliers, Outliers)):
            raise ConfigurationError(f"`outliers` must be 'default', None or an `Outliers` rule; got {outliers!r}.")
        self.outliers = Outliers() if isinstance(outliers, str) else outliers
        self.patience = arguments.whole_number("patience", patience, at_least=0)
        self.lr_factor = arguments.number("lr_factor", lr_factor, above=0, at_most=1)
        self.lr_cut_steps = arguments.whole_number("lr_cut_steps", lr_cut_steps, at_least=1)
        self.folder = None if folder is None else arguments.local_path("folder", folder)
        self.exclude = arguments.patterns("exclude", exclude)
        self._counts = _Counts()
        self._detectors: dict[int, Detector] = {}
        self._expects_spike = False

    @property
    def num_rollbacks(self) -> int:
        """The rollbacks so far."""
        return self._counts.rollbacks

    @property
    def local_bytes(self) -> int:
        """The size of the restore point on this rank, during `fit`. A second snapshot lies beside it."""
        phases = self._run and self._run.phases.get(self)
        return phases.local_bytes if isinstance(phases, _RollingBack) else 0

    def expect_spike(self) -> None:
        """Exempts the coming step from the statistical test, and keeps it out of the statistics.

        Call it in `training_step`, on any rank. `max_loss` and the check for NaN still hold.
        """
        self._expects_spike = True

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if self not in run.loaded:
            run.checkpoint_lacks(self, "Its statistics start afresh.")
            self._counts, self._detectors = _Counts(), {}
        adapter = run.adapter
        excluded = adapter.name_map.select(self.exclude, argument="exclude")
        if trained := [name for name, shard in adapter.weights.items() if name in excluded and shard.trainable]:
            raise ConfigurationError(
                f"`exclude` names {names.listed(trained)}, which can train, so a rollback would leave them as the "
                "spike made them. Exclude only what is frozen."
            )
        return _RollingBack(self, run, excluded)

    @override
    def _save(self) -> dict[str, Any]:
        detectors = {index: detector.save() for index, detector in self._detectors.items()}
        return {"counts": asdict(self._counts), "optimizers": detectors}

    @override
    def _save_alone(self) -> dict[str, Any]:
        return self._save() | {"expects_spike": self._expects_spike}

    @override
    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._expects_spike = state["expects_spike"]

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, counts=dict, optimizers=dict)
        counts = load_counts(_Counts, state["counts"], self.state_key)
        detectors = {index: Detector.load(saved, self.state_key) for index, saved in state["optimizers"].items()}
        self._counts, self._detectors = counts, detectors


@dataclass
class _Counts:
    """What has happened so far, over all optimizers."""

    applied_steps: int = 0
    """Rewound by a rollback, unlike the others."""
    rollbacks: int = 0
    rollbacks_without_progress: int = 0
    skipped: int = 0
    shifts: int = 0
    lr_cut_steps_left: int = 0


class _RollingBack(Phases, Rewindable):
    """Judges the steps of one run, and keeps its restore points."""

    judges = True

    def __init__(self, owner: SpikeRollback, run: Run, excluded: set[str]) -> None:
        self._owner, self._run, self._excluded = owner, run, excluded
        guards = [feature for feature in run.features if isinstance(feature, NonFiniteGuard)]
        self._guards_limit = max((guard.non_finite_limit for guard in guards), default=0)
        self._judged: dict[int, Readings] = {}
        """What each optimizer's history gets if its step is applied."""
        self._spikes: list[tuple[Step, str, Verdict, Fault | None]] = []
        self._has_announced = False

    @cached_property
    def points(self) -> RestorePoints:
        """The restore points. The first is taken before the first forward, when every feature has started."""
        run, owner = self._run, self._owner
        make_store = partial(FileStore, owner.folder) if owner.folder else MemoryStore
        points = RestorePoints(run.adapter, Coverage(run, self._excluded), make_store, owner.confirm_steps, run.host)
        run.cleanup.callback(points.close)
        return points

    @property
    def local_bytes(self) -> int:
        return self.points.confirmed.share.nbytes if "points" in vars(self) else 0

    @override
    def before_forward(self, batch: Batch) -> None:
        owner, batch.restore_snapshot = self._owner, self.points.go_back
        batch.precedes_a_snapshot = (owner._counts.applied_steps + 1) % owner.snapshot_every == 0

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        return {"ballast/expects_spike": step.adapter.group.zero_and_one[self._owner._expects_spike]}

    @override
    def judge(self, step: Step) -> Verdict:
        detectors, index = self._owner._detectors, step.optimizer_index
        self._judged[index] = step.readings
        if index not in detectors:
            detectors[index] = Detector()
        verdict, cause = self._verdict(step, detectors[index])
        if verdict is Verdict.APPLY and cause:  # The new level holds for the other optimizers too.
            detectors |= {other: Detector() for other in detectors if other != index}
        if verdict is Verdict.ROLL_BACK:
            step.batch.roll_back = self.points.go_back
        if cause:
            fault = None if verdict is Verdict.APPLY else self._find_fault(step, detectors[index].history)
            self._spikes.append((step, cause, verdict, fault))
        return verdict

    @override
    def before_update(self, step: Step) -> None:
        self.points.before_update(step)
        if self._owner._counts.lr_cut_steps_left:
            step.scale_rate(self._owner.lr_factor)

    @override
    def after_update(self, step: Step) -> None:
        if (readings := self._judged.pop(step.optimizer_index, None)) is not None and step.applied:
            self._owner._detectors[step.optimizer_index].commit(readings, self._owner.outliers)

    @override
    def mark(self) -> Any:
        return self._owner._counts.applied_steps, {
            index: detector.history for index, detector in self._owner._detectors.items()
        }

    @override
    def rewind(self, mark: Any) -> None:
        self._owner._counts.applied_steps, histories = mark
        for index, detector in self._owner._detectors.items():
            detector.history = histories.get(index, History())

    @override
    def end_batch(self, batch: Batch) -> None:
        counts, points = self._owner._counts, self.points
        spikes, self._spikes = self._spikes, []
        self._owner._expects_spike &= batch.accumulates
        for spike in spikes:
            self._tell(*spike, restore_point=points.confirmed.step)
        if not batch.applied:
            return
        counts.applied_steps += 1
        counts.lr_cut_steps_left = max(counts.lr_cut_steps_left - 1, 0)
        if points.advance(self._run.host.step, snapshot_is_due=counts.applied_steps % self._owner.snapshot_every == 0):
            counts.rollbacks_without_progress = 0
        if not self._has_announced:  # Only now does the optimizer have its state.
            self._has_announced, where = True, self._owner.folder or "host memory"
            mebibytes = points.next_size() / 2**20
            size = f"{mebibytes:,.1f}" if mebibytes >= 0.1 else "less than 0.1"
            log.info(f"SpikeRollback keeps up to 2 snapshots of {size} MiB for each rank, in {where}.")

    def _verdict(self, step: Step, detector: Detector) -> tuple[Verdict, str]:
        owner, readings = self._owner, step.readings
        # An overflow is the loss scaler's business.
        is_bad = not readings.finite and not (readings.loss_is_finite and (step.adapter.loss_scale() or 1) > 1)
        count = detector.non_finite_in_a_row = detector.non_finite_in_a_row + 1 if is_bad else 0
        if owner.max_loss is not None and readings.loss is not None and owner.max_loss < readings.loss < math.inf:
            return detector.demand_rollback(), f"the loss is {readings.loss:.4g}, above `max_loss={owner.max_loss:g}`"
        if is_bad and not self._guards_limit:
            cause = f"the {'gradients are' if readings.loss_is_finite else 'loss is'} not finite"
            return detector.skip_or_roll_back(readings, owner.patience), cause
        # A guard skips bad batches. If that does not help, the weights may be at fault: try once before it gives up.
        if is_bad and self._guards_limit // 2 + 1 == count < self._guards_limit:
            return detector.demand_rollback(), f"{count} steps in a row were not finite"
        if step.numbers["ballast/expects_spike"]:
            del self._judged[step.optimizer_index]
            detector.note_heavy_step(step.host.logged_step)
        elif owner.outliers is not None and readings.loss_is_finite:
            frozen = _checksum(step.adapter.updates.frozen)
            return detector.judge(readings, step.host.logged_step, owner.outliers, owner.patience, frozen)
        return Verdict.APPLY, ""

    def _find_fault(self, step: Step, history: History) -> Fault:
        max_loss, rule = self._owner.max_loss, self._owner.outliers
        limits = [math.inf if max_loss is None else max_loss]
        if rule is not None:
            limits.append(history.losses.limit(rule, rule.min_loss_spread))
        usual_norm = statistics.fmean(history.norms.values or [math.inf])
        return find_fault(step, loss_limit=min(limits), usual_norm=usual_norm, restore_point=self.points.confirmed)

    def _tell(self, step: Step, cause: str, verdict: Verdict, fault: Fault | None, *, restore_point: int) -> None:
        host, counts, start = self._run.host, self._owner._counts, f"Step {step.number}: {cause}."
        readings: dict[str, Any] = {"loss": step.readings.loss, "grad_norm": step.readings.norm}
        if fault is None:
            counts.shifts += 1
            counts.rollbacks_without_progress = 0
            message = f"{start} It has stayed there on restored weights, so it is taken for the new level."
            report_incident(host, "level_shift", message, step=step.number, count=counts.shifts, **readings)
        elif verdict is Verdict.SKIP:
            counts.skipped += 1
            message = f"{start} The step was skipped. {fault}"
            report_fault(host, "spike_skip", message, fault, count=counts.skipped, **readings)
        else:
            counts.rollbacks += 1
            counts.rollbacks_without_progress += 1
            counts.lr_cut_steps_left = self._owner.lr_cut_steps if self._owner.lr_factor < 1 else 0
            message = f"{start} Rolled back to the state before step {restore_point}. {fault}"
            details = readings | {"count": counts.rollbacks, "restore_point": restore_point}
            report_fault(host, "rollback", message, fault, **details)
            if counts.rollbacks_without_progress >= self._owner.max_rollbacks:
                raise DivergenceError(
                    f"{message} That makes {counts.rollbacks_without_progress} rollbacks with no new restore point, "
                    "the limit of `max_rollbacks`. The model holds the last one. Check the data, lower the learning "
                    "rate, set `lr_factor`, or call `expect_spike` if the loss is meant to jump.",
                    **fault.fields(),
                )


@lru_cache(maxsize=4)
def _checksum(frozen: frozenset[str]) -> int:
    return zlib.crc32(" ".join(sorted(frozen)).encode())
