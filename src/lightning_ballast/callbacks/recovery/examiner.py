"""Decides whether the weights are at fault: statistics raise the suspicion, and an experiment settles it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast import log
from lightning_ballast.callbacks.recovery.detector import Detector
from lightning_ballast.callbacks.recovery.experiment import Experiments, Figures
from lightning_ballast.callbacks.recovery.restore_points import RestorePoints
from lightning_ballast.core import Batch, Run, Step, Verdict
from lightning_ballast.rules.spikes import Baseline, Outliers, severity
from lightning_ballast.strategy import Adapter

_KNOWN_EVERY = 17
"""The steps between two known steps. It is prime, so that it does not keep meeting a penalty on every k-th step."""
_STEPS_FOR_A_PASS = 200
"""After each step that was run again, routine experiments rest for this long. That keeps their cost under 1%."""
_RAISED_RATE = 1.5
"""At this many times the restore point's rate, the schedule explains a setback, and a rollback would not help."""
_BLOW_UP = 5
_LARGEST = "ballast/largest_weights"


class _Weights(Enum):
    """How today's weights compare with the restore point's."""

    SOUND = auto()
    WORSE = auto()
    """They may well recover. They go on training, but do not become the restore point."""
    DAMAGED = auto()


@dataclass(frozen=True)
class Evidence:
    """Why the weights are at fault."""

    words: str
    figures: Figures | None = None


class Examiner:
    """Examines the weights of one run when its loss has risen, and chooses which snapshots become restore points."""

    def __init__(
        self,
        run: Run,
        points: Callable[[], RestorePoints],
        detectors: dict[int, Detector],
        rule: Outliers,
        *,
        patience: int,
        reruns: bool,
    ) -> None:
        self._run, self._points, self._detectors, self._rule = run, points, detectors, rule
        self._patience = max(patience, 1)
        self._experiments = Experiments(run) if reruns and Experiments.are_possible(run) else None
        self._leaders: set[int] = set()
        """The optimizers that have a loss of their own."""
        self._losses: dict[int, float] = {}
        """Those of the running step, by optimizer."""
        self._evidence: dict[int, Evidence] = {}
        """It causes a rollback if that optimizer's next loss is high too."""
        self._questioned: int | None = None
        """The optimizer whose loss keeps the pending snapshot waiting for an experiment."""
        self._is_snapshot_sound = self._are_getting_worse = False
        self._begins_step = True
        self._largest_weight = 0.0
        """As it was last measured, for the next baseline."""
        self._known_age = _KNOWN_EVERY
        self._rest = 0
        """The steps until the next experiment on a snapshot. One that needs it sooner is dropped."""

    @property
    def has_a_suspicion(self) -> bool:
        return self.has_evidence or any(detector.suspects for detector in self._detectors.values())

    @property
    def has_evidence(self) -> bool:
        return bool(self._evidence)

    def begin_batch(self, batch: Batch) -> None:
        if self._begins_step:
            for detector in self._detectors.values():
                if detector.baseline is None and detector.history.losses.top is not None:
                    detector.rebase(self._rule, _largest_weight(self._run.adapter), may_rise=True)
        if self._experiments is not None:
            if self._begins_step:
                suspects = max((detector.suspects for detector in self._detectors.values()), default=0)
                is_due = suspects + 1 >= self._patience or self._questioned is not None
                self._experiments.begin_step(stores=is_due or self._known_age + 1 >= _KNOWN_EVERY)
            self._experiments.begin_batch(batch)

    def measure(self, step: Step) -> dict[str, Tensor]:
        """Sends each rank's largest weight with the step's own all-reduce, if a new baseline may follow."""
        if not self._points().may_advance(snapshot_is_due=step.batch.precedes_a_snapshot):
            return {}
        group = step.adapter.group
        by_rank = torch.zeros(group.size, device=group.device)
        by_rank[group.rank] = _own_largest_weight(step.adapter)
        return {_LARGEST: by_rank}

    def read(self, step: Step) -> None:
        if _LARGEST in step.vectors:
            self._largest_weight = severity(step.vectors[_LARGEST].amax().item())

    def see(self, step: Step) -> Evidence | None:
        """Notes a step's finite loss, and returns the evidence if the run must now go back."""
        index, loss = step.optimizer_index, step.readings.loss
        detector, evidence = self._detectors[index], self._evidence.pop(index, None)
        if step.leads:
            self._leaders.add(index)
        if loss is None:
            return None
        self._losses[index], is_suspect = loss, self._is_suspect(index, loss)
        detector.suspects = detector.suspects + 1 if is_suspect else 0
        return evidence if is_suspect else None

    def review(self, batch: Batch) -> None:
        """Makes the experiment that is due after this batch, if any. Call it on all ranks."""
        self._begins_step = not batch.accumulates
        if batch.accumulates:
            return
        losses, self._losses = self._losses, {}
        suspects = [index for index in losses if self._detectors[index].suspects >= self._patience]
        if suspects:
            self._examine_a_rise({index: losses[index] for index in suspects})
        elif batch.applied and batch.verdict is Verdict.APPLY and losses and not self.has_a_suspicion:
            self._known_age, self._rest = self._known_age + 1, max(self._rest - 1, 0)
            if self._experiments:
                self._experiments.note_an_ordinary_step()
            if self._questioned in losses:
                self._examine_a_snapshot(self._questioned, losses[self._questioned])
            elif self._known_age >= _KNOWN_EVERY and self._experiments and self._experiments.latest:
                self._experiments.keep_as_known()
                self._known_age = 0

    def vouches_for_the_snapshot(self) -> bool | None:
        """Whether the pending snapshot is no worse than the restore point, or None if that is not known yet."""
        if self.has_a_suspicion or self._questioned is not None:
            return None
        is_examined, self._is_snapshot_sound = self._is_snapshot_sound, False
        if not is_examined and (risen := self._risen()) is not None:
            if self._experiments is not None:
                self._questioned = None if self._rest else risen
                return False if self._rest else None
            if not (is_examined := self._has_settled(risen)):
                return False
        for detector in self._detectors.values():
            is_free = self._is_a_game or detector.warm_baseline(self._rule) is None
            detector.rebase(self._rule, self._largest_weight, may_rise=is_examined or is_free)
            if not self._rest:
                detector.cleared = None
        return True

    def close(self) -> None:
        if self._experiments is not None:
            self._experiments.close()

    def note_rollback(self) -> None:
        self._losses, self._evidence, self._questioned, self._is_snapshot_sound = {}, {}, None, False
        self._known_age, self._rest = _KNOWN_EVERY, 0

    @property
    def _is_a_game(self) -> bool:
        """Whether several losses train the model. One player's may then rise because the other has learnt."""
        return len(self._leaders) > 1

    def _is_suspect(self, index: int, loss: float) -> bool:
        detector, rule = self._detectors[index], self._rule
        baseline, cleared = detector.warm_baseline(rule), detector.cleared
        if baseline is None or loss <= baseline.level + baseline.margin(rule) or loss <= severity(cleared):
            return False
        # Data that keeps getting harder must not cost an experiment at each turn, so that is left to the snapshots.
        is_near = cleared is not None and loss <= rule.severe_ratio * abs(cleared) and not self._are_getting_worse
        if is_near and self._experiments and loss <= detector.history.losses.limit(rule, rule.min_loss_spread):
            return False
        return loss > baseline.level + self._margin(index, baseline)

    def _margin(self, index: int, baseline: Baseline) -> float:
        """The rise of this optimizer's loss that counts as damage. A raised learning rate widens it."""
        detector, rule = self._detectors[index], self._rule
        losses = detector.history.losses
        margin = max(baseline.margin(rule), rule.sigmas * max(losses.ripple, losses.peak / 100))
        if self._is_a_game:
            return max(margin, rule.severe_ratio * baseline.peak)
        detector.top_rate = max(detector.top_rate, learning_rate(self._run.host.optimizers[index]))
        return 4 * margin if detector.top_rate > _RAISED_RATE * baseline.rate else margin

    def _risen(self) -> int | None:
        """The first optimizer whose loss has a higher level than at the restore point."""
        if self._is_a_game:
            return None
        for index, detector in self._detectors.items():
            baseline = detector.warm_baseline(self._rule)
            if baseline and detector.history.losses.level > baseline.level + baseline.tolerance(self._rule):
                return index
        return None

    def _has_settled(self, index: int) -> bool:
        """Stands in for the experiment on a snapshot. A divergence goes on rising, and harder data does not."""
        detector = self._detectors[index]
        assert detector.baseline is not None
        return not detector.history.losses.is_rising(detector.baseline.tolerance(self._rule))

    def _examine_a_rise(self, losses: dict[int, float]) -> None:
        index, loss = next(iter(losses.items()))
        weights, figures = self._compare(index, loss, is_routine=False)
        evidence = self._evidence_of(index, loss, weights, figures)
        for each, own_loss in losses.items():
            detector = self._detectors[each]
            assert detector.baseline is not None
            if evidence is not None:
                self._evidence[each], detector.cleared = evidence, None
                continue
            # Weights that are worse already are looked at again soon, and harder data only if it gets harder still.
            margin = detector.baseline.margin(self._rule)
            headroom = margin / 4 if weights is _Weights.WORSE else max(margin / 2, abs(own_loss) / 4)
            detector.cleared, detector.suspects = own_loss + headroom, 0

    def _examine_a_snapshot(self, index: int, loss: float) -> None:
        weights, figures = self._compare(index, loss, is_routine=True)
        self._questioned = None
        self._is_snapshot_sound = self._has_settled(index) if weights is None else weights is _Weights.SOUND
        if not self._is_snapshot_sound:
            self._points().discard()
        if (evidence := self._evidence_of(index, loss, weights, figures)) is not None:
            self._evidence[index], self._detectors[index].cleared = evidence, None

    def _compare(self, index: int, loss: float, *, is_routine: bool) -> tuple[_Weights | None, Figures | None]:
        """Makes the experiment. Both results are None where none can be made."""
        experiments, rule, baseline = self._experiments, self._rule, self._detectors[index].baseline
        if experiments is None or baseline is None:
            return None, None
        margin, tolerance = self._margin(index, baseline), baseline.tolerance(rule)

        def is_sound(figures: Figures) -> bool:
            if figures.suspect_restored is not None:
                return severity(figures.suspect_now) - figures.suspect_restored <= tolerance / 4
            before, now = figures.known_before, figures.known_now
            # A known step that was high itself may hide a drift, unless an experiment has just found none.
            is_telling = now <= baseline.level + margin / 2 or (self._rest > 0 and not self._are_getting_worse)
            return not is_routine and is_telling and now <= before + max(tolerance, rule.min_loss_spread * abs(before))

        # A teacher or a target network stays as it is, unless the loss is extreme. It defines the task.
        shards, is_extreme = self._run.adapter.weights, loss > rule.severe_ratio * baseline.peak
        names = shards.keys() if is_extreme else {name for name in self._run.optimized() if shards[name].trainable}
        passes, restored = experiments.passes, partial(self._points().showing, names)
        figures = experiments.run(restored, is_sound=is_sound)
        weights = _Weights.SOUND if figures is None or figures.gain <= tolerance / 4 else _Weights.WORSE
        if figures is not None and self._shows_damage(figures, baseline, margin):
            # Weights that do well on what they have just trained on have only forgotten the rest.
            gain = math.inf if is_routine else experiments.gain_on_the_last_ordinary_step(restored)
            is_damage = is_extreme if gain is None else gain > margin / 4
            if is_damage:
                weights = _Weights.DAMAGED
        self._rest += _STEPS_FOR_A_PASS * (experiments.passes - passes)
        if figures is None:
            return None, None
        self._are_getting_worse = weights is not _Weights.SOUND and baseline.has_fallen
        if weights is not _Weights.DAMAGED:
            log.info(f"Step {self._run.host.step}: the loss has risen, but calls for no rollback. {figures}")
        return weights, figures

    def _shows_damage(self, figures: Figures, baseline: Baseline, margin: float) -> bool:
        """Whether the restore point's weights do far better on both steps, and nothing harmless explains that."""
        if figures.known_restored is None or figures.gain <= margin:
            return False
        rise = severity(figures.known_now) - figures.known_before
        is_recovering = rise < -margin / 4
        # If the loss has got a new term, the restore point's weights do not bring the old figure back either.
        has_a_new_term = figures.known_restored - figures.known_before > max(margin, rise / 4)
        if is_recovering or has_a_new_term:
            return False
        # A gradual rise tells only of a loss that training lowers, which that of a policy or a player need not be.
        is_sudden = rise > 2 * margin and figures.known_before - figures.known_restored < max(margin, rise / 10)
        is_absurd = severity(figures.suspect_now) > self._rule.severe_ratio**3 * baseline.peak
        return (baseline.has_fallen and not self._is_a_game) or is_sudden or is_absurd

    def _evidence_of(
        self, index: int, loss: float, weights: _Weights | None, figures: Figures | None
    ) -> Evidence | None:
        """Without an experiment, only what no change of the data would explain is evidence."""
        if weights is not None:
            return Evidence(str(figures), figures) if weights is _Weights.DAMAGED else None
        baseline, ratio = self._detectors[index].baseline, self._rule.severe_ratio
        if baseline is None or loss <= ratio * baseline.peak:
            return None
        if (largest := _largest_weight(self._run.adapter)) > _BLOW_UP * baseline.largest_weight > 0:
            return Evidence(f"The largest weight has grown from {baseline.largest_weight:.4g} to {largest:.4g}.")
        if loss > ratio**3 * baseline.peak and self._points().has_moved_on:
            return Evidence(f"That is over {ratio**3:g} times as much as the run had ever had by then.")
        return None


def learning_rate(optimizer: Optimizer) -> float:
    """The highest of its groups'. A rate that is a tensor makes the host wait."""
    return max((float(group.get("lr") or 0) for group in optimizer.param_groups), default=0.0)


def _largest_weight(adapter: Adapter) -> float:
    """The largest magnitude among the weights that train. Call it on all ranks."""
    return severity(adapter.group.gather(_own_largest_weight(adapter)).amax().item())


@torch.no_grad()
def _own_largest_weight(adapter: Adapter) -> Tensor:
    group = adapter.group
    values = (shard.read().data for shard in adapter.weights.values() if shard.trainable)
    peaks = [
        torch.linalg.vector_norm(each, math.inf).to(group.device, torch.float32) for each in values if each.numel()
    ]
    return torch.stack(peaks).amax() if peaks else torch.zeros((), device=group.device)
