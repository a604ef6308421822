"""Tells from a job's earlier starts which steps crash it, and whether more restarts would help."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from lightning_ballast.core.attempts import Attempt

MOST_CRASHES = 6
"""With no progress. That is two for each of three steps, and is enough to go back from three bad checkpoints."""
SAME_AGE = 1.5
"""In seconds. Two jobs that are killed at the same age have met a timer."""


@dataclass
class Crashes:
    """What a job's starts have shown. Steps are counted as loggers count them."""

    to_skip: dict[int, Attempt] = field(default_factory=dict)
    """Each step that crashes the job, with its last crash."""
    dead_workers: set[int] = field(default_factory=set)
    """The steps in which a loader's worker was found dead. It reads ahead, so a later step may have killed it."""
    unpassed: list[Attempt] = field(default_factory=list)
    """The crashes since which no start has got any further."""

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Crashes":
        crashes = cls()
        for attempt in attempts:
            if attempt.first_step is not None:
                crashes._add(attempt, attempt.first_step)
        return crashes

    @property
    def in_a_loop(self) -> list[Attempt]:
        """The crashes that have come again at their place, if there are so many that no restart will help."""
        places = [[each for each in self.unpassed if each.step == step] for step in {e.step for e in self.unpassed}]
        repeated = [each for place in places if _are_no_accident(place) for each in place]
        return sorted(repeated, key=lambda each: each.number) if len(repeated) >= MOST_CRASHES else []

    @property
    def kills(self) -> dict[int, Attempt]:
        """The steps in which the job has been killed, and that may yet prove healthy. Each has its last kill."""
        killed = (each for each in self.unpassed if each.cause == "kill")
        return {step: each for each in killed if (step := _culprit(each)) is not None and step not in self.to_skip}

    def _add(self, attempt: Attempt, first_step: int) -> None:
        skipped = {each.step for each in self.to_skip.values()}

        def has_passed(crash: Attempt) -> bool:
            return any(step not in skipped for step in range(max(crash.step, first_step), attempt.step))

        self.unpassed = [each for each in self.unpassed if not has_passed(each)]
        if attempt.has_crashed and not _is_a_preemption(attempt):
            self.unpassed.append(attempt)
            step = _culprit(attempt)
            if has_lost_a_worker(attempt):
                self.dead_workers.add(attempt.step if step is None else step)
            alike = [each for each in self.unpassed if _culprit(each) == step]
            if (
                step is not None
                and _are_no_accident(alike)
                and (has_failed_to_load(attempt) or self._ran_until(attempt))
            ):
                self.to_skip[step] = attempt

    def _ran_until(self, crash: Attempt) -> bool:
        """Whether a start has come to that step from an earlier one. A bad node or setting fails at any first step."""
        ran = (each for each in self.unpassed if each.first_step is not None and each.first_step < crash.step)
        return any(each.step == crash.step if each.is_exact else each.step <= crash.step for each in ran)


def has_failed_to_load(crash: Attempt) -> bool:
    """Whether the data has raised, which the next start can check before it skips."""
    return (crash.cause, crash.activity) == ("exception", "data") and not has_lost_a_worker(crash)


def has_lost_a_worker(crash: Attempt) -> bool:
    return "DataLoader worker (pid" in crash.message


def _is_a_preemption(crash: Attempt) -> bool:
    """Whether it was killed after a signal. A launcher signals after a rank's death too, but that has an incident."""
    return crash.cause == "kill" and crash.was_signalled and not crash.has_an_incident


def _culprit(crash: Attempt) -> int | None:
    """The step that may have caused it. Ballast's own errors have remedies of their own, or none."""
    return None if crash.is_refusal else crash.crashed_step


def _are_no_accident(crashes: Sequence[Attempt]) -> bool:
    """Whether crashes at one place have their cause there."""
    for one, other in combinations(crashes, 2):
        if "exception" in (one.cause, other.cause):
            if one.error == other.error:
                return True
        elif one.cause == other.cause == "kill" and abs(one.elapsed - other.elapsed) < SAME_AGE:
            continue
        # A job's first step may compile for minutes, so two accidents can well fall into it.
        elif len(crashes) > 2 or any(each.step != each.first_step for each in (one, other)):
            return True
    return False
