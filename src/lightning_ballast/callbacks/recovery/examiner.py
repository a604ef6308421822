"""Decides whether the weights are at fault: statistics raise the suspicion, and an experiment settles it.

The experiment asks whether the restore point's weights do better than today's on every batch that is at hand. Harder
data fails that on the known batch, a new task on the suspect one, and forgetting on the batch from before the rise.

- A snapshot becomes the restore point unless they do better by more than the noise.
- A loss that stays a margin up, or jumps by two, causes a rollback if they do better by a margin.
- Where a higher loss need not mean worse weights, as for a policy or a player, the rise must also be sudden.
- Where no experiment can be made, only what no change of the data would explain causes a rollback.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ballast import log
from lightning_ballast.callbacks.recovery.budget import STEPS_FOR_A_FORWARD, Budget
from lightning_ballast.callbacks.recovery.detector import Detector
from lightning_ballast.callbacks.recovery.experiment import Experiments, Figures
from lightning_ballast.callbacks.recovery.restore_points import RestorePoints
from lightning_ballast.callbacks.recovery.stored_steps import StoredStep
from lightning_ballast.core import Batch, Run, Step, Verdict
from lightning_ballast.rules.spikes import Baseline, Outliers, severity
from lightning_ballast.state.snapshot import Snapshot
from lightning_ballast.strategy import Adapter

_RAISED_RATE = 1.5
"""At this many times the restore point's rate, the schedule explains a setback, and a rollback would not help."""
_BLOW_UP = 5
_LARGEST = "ballast/largest_weights"


@dataclass(frozen=True)
class Evidence:
    """Why the weights are at fault."""

    words: str
    figures: Figures | None = None


@dataclass
class _Candidate:
    """What is known of the pending snapshot."""

    first_step: StoredStep | None = None
    is_sound: bool | None = None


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
        snapshot_every: int,
        reruns: bool,
    ) -> None:
        self._run, self._points, self._detectors, self._rule = run, points, detectors, rule
        self._patience, self._snapshot_every = max(patience, 1), snapshot_every
        self._experiments = Experiments(run) if reruns and Experiments.are_possible(run) else None
        self._leaders: set[int] = set()
        """The optimizers that have a loss of their own."""
        self._losses: dict[int, float] = {}
        """Those of the running step, by optimizer."""
        self._evidence: dict[int, Evidence] = {}
        """It causes a rollback at that optimizer's next step."""
        self._candidate = _Candidate()
        self._followed: WeakSet[Snapshot] = WeakSet()
        """The snapshots whose first step has been stored."""
        self._kept_step: int | None = None
        """The last restore point of which the log has said that it stays."""
        self._begins_step = True
        self._largest_weight = 0.0
        """As it was before the latest snapshot, for the next baseline."""

    @property
    def has_a_suspicion(self) -> bool:
        return self.has_evidence or any(detector.suspects for detector in self._detectors.values())

    @property
    def has_evidence(self) -> bool:
        return bool(self._evidence)

    def begin_batch(self, batch: Batch) -> None:
        if self._begins_step:
            suspects = 0
            for detector in self._detectors.values():
                suspects = max(suspects, detector.suspects)
                if detector.baseline is None and detector.history.losses.top is not None:
                    detector.rebase(self._rule, _largest_weight(self._run.adapter), may_rise=True)
            if self._experiments is not None:
                stores = suspects + 1 >= self._patience or self._points().newest not in self._followed
                self._experiments.steps.begin_step(stores=stores)
        if self._experiments is not None:
            self._experiments.steps.begin_batch(batch)

    def measure(self, step: Step) -> dict[str, Tensor]:
        """Sends each rank's largest weight with the step's own all-reduce, if a snapshot follows."""
        if not step.batch.precedes_a_snapshot:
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
        return evidence if evidence and (evidence.figures or is_suspect) else None

    def review(self, batch: Batch) -> None:
        """Makes the experiment that is due after this batch, if any. Call it on all ranks."""
        self._begins_step = not batch.accumulates
        if batch.accumulates:
            return
        losses, self._losses = self._losses, {}
        if self._experiments is not None:
            self._experiments.budget.steps += 1
        is_applied = batch.applied and batch.verdict is Verdict.APPLY
        if suspects := {index: losses[index] for index in losses if self._detectors[index].suspects >= self._patience}:
            self._examine_a_rise(suspects)
        elif self._experiments and losses and is_applied and not self.has_a_suspicion:
            self._follow_an_ordinary_step(self._experiments, *next(iter(losses.items())))

    def vouches_for_the_snapshot(self) -> bool | None:
        """Whether the pending snapshot is no worse than the restore point, or None if that is not known yet."""
        candidate, experiments, has_risen = self._candidate, self._experiments, self._has_risen
        if self.has_a_suspicion:
            return None
        if candidate.is_sound is None and experiments and self._needs_the_experiment(experiments):
            if candidate.first_step is None:
                return None
            candidate.is_sound = False  # There was no budget for it, and later weights would not speak for it.
        self._candidate = _Candidate()
        if not (self._has_settled if candidate.is_sound is None else candidate.is_sound):
            return False
        if experiments and candidate.first_step:
            experiments.steps.known = candidate.first_step
        for detector in self._detectors.values():
            is_free = self._is_a_game or detector.warm_baseline(self._rule) is None
            detector.rebase(self._rule, self._largest_weight, may_rise=has_risen or is_free)
        return True

    def close(self) -> None:
        self._candidate = _Candidate()
        if self._experiments is not None:
            self._experiments.steps.close()

    def note_rollback(self) -> None:
        self._losses, self._evidence, self._candidate = {}, {}, _Candidate()
        if self._experiments is not None:
            self._experiments.budget = Budget()  # It is for healthy runs, and this one may soon need it again.

    @property
    def _is_a_game(self) -> bool:
        """Whether several losses train the model. One player's may then rise because the other has learnt."""
        return len(self._leaders) > 1

    @property
    def _has_risen(self) -> bool:
        return not self._is_a_game and any(detector.has_risen(self._rule) for detector in self._detectors.values())

    @property
    def _has_settled(self) -> bool:
        """Stands in for the experiment on a snapshot. A divergence goes on rising, and harder data does not."""
        return self._is_a_game or not any(detector.keeps_rising(self._rule) for detector in self._detectors.values())

    def _can_compare(self, experiments: Experiments) -> bool:
        are_warm = any(detector.warm_baseline(self._rule) for detector in self._detectors.values())
        return experiments.steps.known is not None and are_warm and not self._is_a_game

    def _needs_the_experiment(self, experiments: Experiments) -> bool:
        """Where snapshots come faster than experiments are paid for, the losses vouch for those in between."""
        is_paid_for = experiments.budget.allows_a_snapshot or self._snapshot_every >= STEPS_FOR_A_FORWARD
        return self._can_compare(experiments) and (is_paid_for or self._has_risen)

    def _measures_the_weights(self, baseline: Baseline) -> bool:
        """Whether a higher loss on the same data means worse weights."""
        return baseline.has_fallen and not self._is_a_game

    def _is_suspect(self, index: int, loss: float) -> bool:
        """A mild setback, as after a batch of one row, heals by itself. So one margin must last, and two need not."""
        detector = self._detectors[index]
        baseline = detector.warm_baseline(self._rule)
        if baseline is None or not detector.is_high(loss, baseline.margin(self._rule)):
            return False
        margin = self._margin(index, baseline)
        is_far = detector.is_high(loss, 2 * margin) or loss > self._rule.severe_ratio * baseline.peak
        return detector.is_high(loss if is_far else min(loss, detector.history.losses.level), margin)

    def _margin(self, index: int, baseline: Baseline) -> float:
        """The baseline's margin. It grows with the loss's level, in a game, and at a raised learning rate."""
        detector, rule = self._detectors[index], self._rule
        margin = max(baseline.margin(rule), rule.sigmas * rule.min_loss_spread * abs(detector.history.losses.level))
        if self._is_a_game:
            return max(margin, rule.severe_ratio * baseline.peak)
        detector.top_rate = max(detector.top_rate, learning_rate(self._run.host.optimizers[index]))
        # At a raised rate, even the loss of the untrained model, which is four margins up, is only a setback.
        is_raised = detector.top_rate > _RAISED_RATE * baseline.rate
        return max(margin, 8 * baseline.margin(rule)) if is_raised else margin

    def _follow_an_ordinary_step(self, experiments: Experiments, index: int, loss: float) -> None:
        steps, points, detector = experiments.steps, self._points(), self._detectors[index]
        baseline = detector.baseline
        if baseline is None or not self._measures_the_weights(baseline):
            steps.keep_as_previous()
        else:  # A step that is high, or well above the last few, may be the start of a rise.
            margin = baseline.margin(self._rule)
            if not detector.is_high(loss, margin) and loss <= detector.history.losses.level + margin / 2:
                steps.keep_as_previous()
        if steps.latest is not None and points.newest not in self._followed:
            self._followed.add(points.newest)
            if points.pending is None:
                steps.known = steps.latest
            else:
                self._candidate.first_step = steps.latest
        is_waiting = self._candidate.first_step is not None and self._candidate.is_sound is None
        if is_waiting and baseline and experiments.budget.allows_a_snapshot and self._can_compare(experiments):
            self._examine_a_snapshot(index, loss, baseline)

    def _examine_a_snapshot(self, index: int, loss: float, baseline: Baseline) -> None:
        # Losses within the noise would add up from snapshot to snapshot, so once that shows, none is forgiven.
        bar = 0.0 if self._has_risen else baseline.spread
        figures = self._compare(self._candidate.first_step, loss, baseline, bar, with_previous=False)
        self._candidate.is_sound = self._has_settled if figures is None else figures.gain <= bar
        if figures is not None and self._shows_damage(index, loss, baseline, figures):
            self._evidence[index] = Evidence(str(figures), figures)
        elif figures and not self._candidate.is_sound and self._kept_step != self._points().confirmed.step:
            self._kept_step = self._points().confirmed.step
            log.info(f"Step {self._run.host.step}: the restore point stays, since a newer snapshot is worse. {figures}")

    def _examine_a_rise(self, losses: dict[int, float]) -> None:
        index, loss = next(iter(losses.items()))
        baseline = self._detectors[index].baseline
        assert baseline is not None
        suspect = self._experiments.steps.latest if self._experiments else None
        margin = self._margin(index, baseline)
        figures = self._compare(suspect, loss, baseline, margin, with_previous=True)
        if figures is None:
            evidence = self._overwhelming_evidence(loss, baseline)
        elif self._shows_damage(index, loss, baseline, figures):
            evidence = Evidence(str(figures), figures)
        else:
            evidence = None
            log.info(f"Step {self._run.host.step}: the loss has risen, but calls for no rollback. {figures}")
        # What the weights have lost so far counts toward the next suspicion, and only the rest is put down to the data.
        lost = figures.gain if figures and 0 < figures.gain <= margin else 0.0
        for each, own_loss in losses.items():
            detector = self._detectors[each]
            if evidence is None:
                detector.cleared, detector.suspects = own_loss - lost, 0
            else:
                self._evidence[each], detector.cleared = evidence, None

    def _compare(
        self, suspect: StoredStep | None, loss: float, baseline: Baseline, bar: float, *, with_previous: bool
    ) -> Figures | None:
        if self._experiments is None:
            return None
        # A teacher or a target network stays as it is, unless the loss is extreme. It defines the task.
        shards, is_extreme = self._run.adapter.weights, loss > self._rule.severe_ratio * baseline.peak
        names = shards.keys() if is_extreme else {name for name in self._run.optimized() if shards[name].trainable}
        return self._experiments.run(suspect, partial(self._points().showing, names), bar, with_previous=with_previous)

    def _shows_damage(self, index: int, loss: float, baseline: Baseline, figures: Figures) -> bool:
        losses, ratio = self._detectors[index].history.losses, self._rule.severe_ratio
        if figures.known_restored is None or figures.has_a_new_term:
            return False
        if figures.gain <= (margin := self._margin(index, baseline)):
            return False
        if self._measures_the_weights(baseline):
            # Without the batch from before the rise, it may be forgetting. That is not extreme, and does not last.
            has_lasted = min(losses.values) > baseline.level + margin / 2
            return figures.previous_now is not None or has_lasted or loss > ratio * baseline.peak
        if figures.previous_before is None:
            is_sudden = loss > ratio * losses.peak
        else:
            is_sudden = severity(figures.previous_now) - figures.previous_before > margin
        return is_sudden or loss > ratio**3 * baseline.peak

    def _overwhelming_evidence(self, loss: float, baseline: Baseline) -> Evidence | None:
        ratio = self._rule.severe_ratio
        if loss <= ratio * baseline.peak:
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
