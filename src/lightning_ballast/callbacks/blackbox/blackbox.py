"""Investigates each bad step, and records the batch behind it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.blackbox import recordings
from lightning_ballast.callbacks.blackbox.capture import CaptureBuffer
from lightning_ballast.callbacks.blackbox.rerunning import RankResult, StepTracer
from lightning_ballast.callbacks.blackbox.tracing import Origin
from lightning_ballast.core import Batch, Batches, Event, Phases, Reruns, Run
from lightning_ballast.core.captures import Capture
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.core.phases import Fault
from lightning_ballast.core.repeating import Repeater
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.hosts import LightningHooks
from lightning_ballast.locations import Url, locate
from lightning_ballast.rules.spikes import severity

_RECORDINGS = "ballast_recordings"


class BlackBox(LightningHooks):
    """Says where a bad step went wrong, and keeps its batch for `replay`.

    When `NonFiniteGuard` or `SpikeRollback` withholds a step, all ranks run its forward and backward again. The
    incident then names the module where it began, and says whether the result was the same. The run goes on as it
    would have without this callback. An ordinary step only copies its batch, on the device, and the random state.

    Args:
        folder: A path or URL for the recordings. By default that is `ballast_recordings` in the log folder.
        max_recordings: How many of the newest recordings are kept.
        max_bytes: A recording that would be larger leaves its batch out.
        max_held_bytes: The most that the copies of one step's batches may take. Beyond it, the oldest are let go.
        rerun: If False, it only records. That is for a `training_step` which must never be called twice.

    Raises:
        UnsupportedError: `training_step` fetches its own batches.
    """

    needs = (Batches, Reruns)

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        max_recordings: arguments.Count = 20,
        max_bytes: arguments.Count = 2**28,
        max_held_bytes: arguments.Count = 2**30,
        rerun: bool = True,
    ) -> None:
        self.folder = None if folder is None else arguments.location("folder", folder)
        self.max_recordings = arguments.whole_number("max_recordings", max_recordings, at_least=0)
        self.max_bytes = arguments.whole_number("max_bytes", max_bytes, at_least=0)
        self.max_held_bytes = arguments.whole_number("max_held_bytes", max_held_bytes, at_least=0)
        self.rerun = arguments.flag("rerun", rerun)

    @override
    def prepare(self, run: Run) -> None:
        if "training_step" in run.use(Batches).fetched_by_hand():
            raise UnsupportedError(
                "`training_step` fetches its own batches from `dataloader_iter`, so BlackBox cannot run a step again. "
                "Take `batch` instead, or remove the callback."
            )

    @override
    def why_idle(self, run: Run) -> str | None:
        return None if any(each.finds_faults for each in run.features) else "No callback withholds bad steps."

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if self.why_idle(run):
            log.warning("BlackBox has nothing to investigate. Add `NonFiniteGuard`, `SpikeRollback` or both.")
            return None
        return _Investigating(self, run)


class _Investigating(Phases):
    """Captures each batch of one run, and investigates the steps that are withheld."""

    def __init__(self, box: BlackBox, run: Run) -> None:
        self._box, self._host, self._group = box, run.host, run.adapter.group
        self._reruns = run.use(Reruns)
        repeater = Repeater(run)
        self._randomness, self._tracer = repeater.randomness, StepTracer(run.adapter, repeater)
        self._uncaptured: Batch | None = None
        self._captures = CaptureBuffer(box.max_held_bytes)
        self._batches_seen = 0
        run.subscribe(Event.TRAINING_STEP, self._capture)

    @override
    def before_forward(self, batch: Batch) -> None:
        self._uncaptured, batch.investigate = batch, partial(self._investigate, batch)

    @override
    def record(self, batch: Batch) -> None:
        batch.investigate = None  # The cycle would keep the batch's memory until the next garbage collection.
        if not batch.accumulates:
            self._captures.clear()

    def _capture(self, training_step: Callable[..., Any], *args: Any) -> Any:
        batch, self._uncaptured = self._uncaptured, None
        if batch is not None:
            counters = self._reruns.counters()
            # A module may make a generator when training or an epoch starts, or in its first step.
            if min(self._batches_seen, counters.batch) < 2:
                self._randomness.find_generators()
            self._batches_seen += 1
            state = self._randomness.state_for_a_batch()
            self._captures.add(Capture(args, counters, state, batch.losses, batch.samples, batch.weight))
        return training_step(*args)

    def _investigate(self, batch: Batch) -> None:
        """Adds the findings to each of the batch's faults. One second run serves them all."""
        # The ranks' batches differ in size, and all ranks must run the same number again.
        counts, wholes = zip(*self._group.gather_objects((len(self._captures), self._captures.are_all)), strict=True)
        captures = self._captures.newest(min(counts))
        results = self._group.gather_objects(self._tracer.repeat(captures)) if self._box.rerun else None
        places: list[tuple[int | None, int]] = [(each.counters.epoch, each.counters.batch) for each in captures]
        shares, has_stepped = self._host.data_share[1], bool(batch.applied)
        record = cache(lambda rank, place: self._record_on(rank, captures[places.index(place)]))
        for fault in batch.faults:
            is_held = (fault.epoch, fault.batch) in places
            findings = _conclude(
                fault, results if is_held else None, shares=shares, has_stepped=has_stepped, are_all=all(wholes)
            )
            if findings.batch is not None:
                fault.epoch, fault.batch = places[findings.batch]
            samples = recording = None
            if not is_held:
                cause = (
                    "An optimizer has stepped since" if all(wholes) else "The step's batches exceed `max_held_bytes`"
                )
                findings.sentences.append(f"{cause}, so BlackBox no longer holds that batch.")
            elif findings.rank is not None:
                samples, recording = record(findings.rank, (fault.epoch, fault.batch))
            _add_to(fault, findings, samples, recording)

    def _record_on(self, rank: int, capture: Capture) -> tuple[Any, str | None]:
        """Returns the samples and the recording's path, on all ranks."""
        group, box = self._group, self._box
        # A logger may choose its folder on each rank by itself, and rank 0's has the incidents.
        log_folder = locate(group.gather_objects(self._host.log_folder if group.rank == 0 else None)[0])
        folder = box.folder or (log_folder if isinstance(log_folder, Url) else log_folder.expanduser()) / _RECORDINGS
        samples, path, objection = None, None, ""
        # Only rank 0 logs, so it has to hear of another rank's failure.
        with keeping_records(self._host, "Some incidents will lack their recording."), group.failing_together():
            if group.rank == rank:
                samples = capture.samples and capture.samples()
            if group.rank == rank and box.max_recordings:
                data, objection = recordings.pack(capture, self._host, self._reruns, samples, box.max_bytes)
                step = capture.counters.step
                path = str(recordings.write(data, folder.absolute(), step, rank, keep=box.max_recordings))
        samples, path, objection = group.gather_objects((samples, path, objection))[rank]
        if objection and path is not None:
            log.warning(f"The recording leaves its batch out, since {objection}.")
        return samples, path


@dataclass
class _Findings:
    """What the second run has told of one fault."""

    rank: int | None
    """The one where it began."""
    batch: int | None = None
    """Its place among the step's batches, if the second run has told."""
    ranks: list[int] = field(default_factory=list)
    """Those that the second run has shown to be at fault."""
    origin: Origin | None = None
    reproducible: bool | None = None
    sentences: list[str] = field(default_factory=list)


def _conclude(
    fault: Fault, results: Sequence[RankResult] | None, *, shares: int, has_stepped: bool, are_all: bool
) -> _Findings:
    """Draws the conclusion from all ranks' second runs. It does not communicate, so all ranks reach the same one.

    There are `shares` of a global batch. If an optimizer `has_stepped` in this batch, the weights were new. Unless the
    batches that ran again `are_all` of the step's, the fault may lie in another.
    """
    findings = _Findings(max(fault.ranks, key=lambda rank: severity(fault.losses[rank]), default=None))
    if results is None:
        return findings
    if failed := [rank for rank, result in enumerate(results) if result.error]:
        findings.sentences.append(f"BlackBox could not run it again on rank {failed[0]}: {results[failed[0]].error}.")
        return findings
    batches = {(rank, at): each for rank, result in enumerate(results) for at, each in enumerate(result.batches)}
    norms = {place: severity(batch.norm) for place, batch in batches.items()}
    # The step's gradient is a mean of these, so one of them is as large. Tensor-parallel ranks have a part of it each.
    is_as_large = 2 * max(norms.values()) * math.sqrt(len(results) / shares) >= severity(fault.norm)
    if origins := {place: batch.origin for place, batch in batches.items() if batch.origin is not None}:
        first = min(origins, key=lambda place: (place[1], origins[place].position))
        (findings.rank, findings.batch), findings.origin = first, origins[first]
        findings.ranks = sorted({rank for rank, _ in origins})
        findings.sentences.append(_describe(origins[first], findings.rank, len(results)))
    elif is_as_large and (findings.rank is None or len(results) == 1):
        findings.rank, findings.batch = largest = max(norms, key=norms.__getitem__)
        findings.ranks = sorted({rank for (rank, _), norm in norms.items() if 2 * norm >= norms[largest]})
    differing = sorted({rank for (rank, _), batch in batches.items() if not batch.has_the_same_loss})
    if is_as_large and not differing:
        findings.reproducible = True
        findings.sentences.append("A second run gave the same result, which points at the data or the model.")
    elif not are_all:
        findings.sentences.append("A second run gave another result, but it lacked the batches past `max_held_bytes`.")
    elif has_stepped or any(result.writes_weights for result in results):
        findings.sentences.append("A second run gave another result, but the batch had changed some weights by then.")
    else:
        findings.reproducible = False
        suspects = names.of_ranks(differing or fault.ranks) if differing or fault.ranks else "some rank"
        findings.sentences.append(f"A second run gave another result, which points at the hardware of {suspects}.")
    return findings


def _describe(origin: Origin, rank: int, size: int) -> str:
    where = f" on rank {rank}" if size > 1 else ""
    if origin.stage == "input":
        return f"The batch itself was not finite{where}."
    if origin.stage == "loss":
        return f"Every module's output was finite{where}, so the cause lies in how the loss is computed."
    if origin.stage == "backward":
        return f"The backward of {origin.module} made the first bad gradient{where}."
    sentence = f"The first output that was not finite{where} is that of {origin.module}"
    return f"{sentence}, which got a bad value from the code of {origin.caller}." if origin.caller else f"{sentence}."


def _add_to(fault: Fault, findings: _Findings, samples: Any, recording: str | None) -> None:
    module, stage = (findings.origin.module, findings.origin.stage) if findings.origin else (None, None)
    fault.ranks = fault.ranks or findings.ranks
    fault.modules.sort(key=lambda name: module not in names.paths_to(name))
    fault.findings = {"module": module, "stage": stage, "rank": findings.rank, "samples": samples}
    fault.findings |= {"recording": recording, "reproducible": findings.reproducible}
    fault.conclusion = " ".join(findings.sentences + [f"The recording is {recording}."] * (recording is not None))
