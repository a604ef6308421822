"""Lays a run's attempts end to end, and finds out which of their steps have lasted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lightning_ballast.core.attempts import Attempt


@dataclass
class Span:
    """An attempt in its place among the others."""

    attempt: Attempt
    is_live: bool = False
    before: "Span | None" = None
    kept: range = range(0)
    """Its steps that no later attempt has taken again."""
    cost: int | None = None
    """The steps that its end has cost, which is known once a later attempt has begun to train."""

    @property
    def end(self) -> float:
        return self.attempt.began + self.attempt.elapsed

    @property
    def taken(self) -> range:
        first, step = self.attempt.first_step, self.attempt.step
        return range(0) if first is None else range(first, step)

    @property
    def suspended(self) -> float:
        return max(self.attempt.elapsed - sum(self.attempt.seconds.values()) - self.attempt.waiting, 0.0)

    @property
    def is_in_the_same_process(self) -> bool:
        return self.before is not None and self.attempt.follows == self.before.attempt.job

    @property
    def is_a_restart(self) -> bool:
        """A second `fit` of one program is none, and neither is a `loop.load`."""
        return self.before is not None and not (self.is_in_the_same_process and self.before.attempt.cause == "finished")


def lay_out(attempts: Sequence[Attempt], *, is_live: bool) -> list[Span]:
    spans = [Span(attempt) for attempt in attempts]
    spans[-1].is_live = is_live
    for before, span in pairwise(spans):
        span.before = before
        _remove_the_overlap(before, span)
    resumed_at, lowest = None, math.inf
    for span in reversed(spans):
        if (first := span.attempt.first_step) is None:
            span.cost = 0
            continue
        if resumed_at is not None:
            if span.attempt.cause == "kill" and not span.attempt.is_exact:  # It may have saved after its last beat.
                span.attempt = replace(span.attempt, step=max(span.attempt.step, resumed_at))
            span.cost = max(span.attempt.step - resumed_at, 0)
        span.kept = range(first, int(min(span.attempt.step, lowest)))
        resumed_at, lowest = first, min(lowest, first)
    return spans


def _remove_the_overlap(before: Span, span: Span) -> None:
    """Counts each second once. A suspended job may wake after its restart, and a launch may precede the last end.

    What overlap is left then comes from the clocks, and the later attempt makes way.
    """
    if (overlap := before.end - span.attempt.began) <= 0:
        return
    asleep = min(overlap, before.suspended)
    before.attempt = replace(before.attempt, elapsed=before.attempt.elapsed - asleep)
    attempt = span.attempt
    early = min(overlap - asleep, start_up := attempt.seconds.get("start-up", 0.0))
    span.attempt = replace(
        attempt,
        began=before.end,
        elapsed=attempt.elapsed - early,
        seconds=attempt.seconds | {"start-up": start_up - early},
        losses_begin=attempt.losses_begin - early,
    )
