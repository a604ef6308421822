"""Draws the conclusion from all ranks' second runs. It does not communicate, so all ranks reach the same one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_ballast import names
from lightning_ballast.callbacks.blackbox.rerunning import Rerun
from lightning_ballast.callbacks.blackbox.tracing import Origin
from lightning_ballast.core.faults import Fault
from lightning_ballast.rules.spikes import severity


@dataclass
class Findings:
    rank: int | None
    """The one where it began."""
    batch: int | None = None
    """Its place among the step's batches, if the second run has told."""
    ranks: list[int] = field(default_factory=list)
    """Those that the second run has shown to be at fault."""
    origin: Origin | None = None
    reproducible: bool | None = None
    sentences: list[str] = field(default_factory=list)


def conclude(
    fault: Fault, reruns: Sequence[Rerun] | None, *, shares: int, has_stepped: bool, are_all: bool
) -> Findings:
    """There are `shares` of a global batch. If an optimizer `has_stepped` in this batch, the weights were new.

    Unless the batches that ran again `are_all` of the step's, the fault may lie in another.
    """
    findings = Findings(max(fault.ranks, key=lambda rank: severity(fault.losses[rank]), default=None))
    if reruns is None:
        return findings
    if failed := [rank for rank, rerun in enumerate(reruns) if rerun.error]:
        findings.sentences.append(f"BlackBox could not run it again on rank {failed[0]}: {reruns[failed[0]].error}.")
        return findings
    outcomes = {(rank, batch): each for rank, rerun in enumerate(reruns) for batch, each in enumerate(rerun.outcomes)}
    norms = {place: severity(outcome.norm) for place, outcome in outcomes.items()}
    # The step's gradient is a mean of these, so one of them is as large. Tensor-parallel ranks have a part of it each.
    is_as_large = 2 * max(norms.values()) * math.sqrt(len(reruns) / shares) >= severity(fault.norm)
    if origins := {place: outcome.origin for place, outcome in outcomes.items() if outcome.origin is not None}:
        first = min(origins, key=lambda place: (place[1], origins[place].position))
        (findings.rank, findings.batch), findings.origin = first, origins[first]
        findings.ranks = sorted({rank for rank, _ in origins})
        findings.sentences.append(_describe(origins[first], findings.rank, len(reruns)))
    elif is_as_large and (findings.rank is None or len(reruns) == 1):
        findings.rank, findings.batch = largest = max(norms, key=norms.__getitem__)
        findings.ranks = sorted({rank for (rank, _), norm in norms.items() if 2 * norm >= norms[largest]})
    differing = sorted({rank for (rank, _), outcome in outcomes.items() if not outcome.has_the_same_loss})
    if is_as_large and not differing:
        findings.reproducible = True
        findings.sentences.append("A second run gave the same result, which points at the data or the model.")
    elif not are_all:
        findings.sentences.append("A second run gave another result, but it lacked the batches past `max_held_bytes`.")
    elif has_stepped or any(rerun.writes_weights for rerun in reruns):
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
