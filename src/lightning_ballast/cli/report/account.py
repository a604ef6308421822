"""Splits a run's wall time into its parts. The fields of a `Report` are those of `--json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from lightning_ballast.cli.incidents.history import LoggedRun
from lightning_ballast.cli.incidents.timeline import Span
from lightning_ballast.cli.report.advice import advice_for
from lightning_ballast.core.activity import SECTIONS
from lightning_ballast.core.attempts import FIRST_STEP, Attempt
from lightning_ballast.redaction import redacted

PARTS = {
    "useful": "useful steps",
    "data": "waiting for data",
    "validation": "validation",
    "saves": "saves",
    "start_up": "start-up",
    "loads": "loads",
    "redone": "redone steps",
    "rolled_back": "skipped or rolled back",
    "hangs": "hangs",
    "not_running": "not running",
    "other": "other",
}
"""Each with its words. All are measured on rank 0.

"saves" is what training has waited for, without a write in the background. "start_up" lasts from the launch to the
first step, and has what that step takes longer than the others. "redone" is the steps that a restart has taken again.
"hangs" lasts from the last progress to the job's end. A start that dies before `fit` counts as "not_running", as does
the time for which the job is suspended. "other" is the ends of epochs and of training, and the user's code between two
steps of a `Loop`.
"""
_PART_OF = {"start-up": "start_up", FIRST_STEP: "start_up", "loading": "loads", "saving": "saves", "data": "data"}
_PART_OF |= dict.fromkeys(("validation data", "validation", "validation end", "evaluation"), "validation")
_KILLED_TOO_SOON = "It had been asked to stop, and had too little time."
_STEPS_OF_A_HANG, _SHORTEST_HANG = 10, 2.0
"""A crash after this many steps' time with no progress, and at least this many seconds, has ended a hang."""


@dataclass(frozen=True)
class Stop:
    """How one start of the job has ended."""

    time: str
    cause: str
    step: int | None
    """None if it had not begun to train."""
    step_is_exact: bool
    activity: str
    ranks: list[int]
    message: str
    steps_lost: int | None
    seconds_lost: float | None
    """From the last step that has lasted until training went on. Both are None until it has."""


@dataclass(frozen=True)
class Report:
    state: str
    """It is "running", "finished" or "stopped"."""
    began: str
    wall_seconds: float
    useful_share: float
    seconds: dict[str, float]
    step: int
    steps: dict[str, int]
    """How many were "useful", "redone" and "rolled_back"."""
    restarts: list[Stop]
    last_stop: Stop | None
    """That of a run which is "stopped"."""
    seconds_without_progress: float | None
    """Of one that is "running"."""
    incidents: dict[str, int]
    advice: str | None


def account_for(runs: Sequence[LoggedRun]) -> Report:
    """Accounts for the runs of one record."""
    timed = [(run, run.span) for run in runs if run.span is not None]
    spans = [span for _, span in timed]
    usual_step = _mean_step([span.attempt for span in spans])
    parts = [_parts_of(span, run.withheld, usual_step) for run, span in timed]
    seconds = {part: round(sum(each[part] for each in parts), 3) for part in PARTS}
    rolled_back, kept = sum(run.withheld for run, _ in timed), sum(len(span.kept) for span in spans)
    redone = sum(len(span.taken) for span in spans) - kept
    restarts = [
        _stop(spans[index - 1], _seconds_lost(spans[index - 1], parts[index - 1], parts[index]))
        for index in range(1, len(spans))
        if spans[index].is_a_restart
    ]
    last = spans[-1]
    state = "running" if last.is_live else "finished" if last.attempt.cause == "finished" else "stopped"
    wall = last.end - spans[0].attempt.began
    return Report(
        state=state,
        began=_as_text(spans[0].attempt.began),
        wall_seconds=round(wall, 3),
        useful_share=round(seconds["useful"] / wall, 5) if wall > 0 else 0.0,
        seconds=seconds,
        step=next((span.attempt.step for span in reversed(spans) if span.attempt.first_step is not None), 0),
        steps={"useful": kept - rolled_back, "redone": redone, "rolled_back": rolled_back},
        restarts=restarts,
        last_stop=_stop(last, None) if state == "stopped" else None,
        seconds_without_progress=round(last.attempt.waiting, 3) if last.is_live else None,
        incidents=dict(Counter(each.kind for run, _ in timed for each in run.incidents).most_common()),
        advice=advice_for(seconds, len(restarts)),
    )


def _mean_step(attempts: Sequence[Attempt]) -> float | None:
    """The seconds of a step with its data, or None if no attempt has come past its first."""
    steps = sum(max(each.step - each.first_step - 1, 0) for each in attempts if each.first_step is not None)
    seconds = sum(each.seconds.get(account, 0.0) for each in attempts for account in ("steps", "data"))
    return seconds / steps if steps else None


def _parts_of(span: Span, withheld: int, usual_step: float | None) -> dict[str, float]:
    """Splits an attempt's time, and the wait before it. Its steps are taken to have been equally long."""
    attempt, parts = span.attempt, dict.fromkeys(PARTS, 0.0)
    accounts, step = dict(attempt.seconds), _mean_step([attempt]) or usual_step
    in_steps = accounts.pop("steps", 0.0)
    if span.taken:  # Only what the first step takes longer than the others is start-up.
        first = accounts.pop(FIRST_STEP, 0.0)
        ordinary = first if step is None else min(first, step)
        in_steps, parts["start_up"] = in_steps + ordinary, first - ordinary
    for account, seconds in accounts.items():
        parts[_PART_OF.get(account, "other")] += seconds
    share = 1 / len(span.taken) if span.taken else 0.0
    redone, rolled_back = (len(span.taken) - len(span.kept)) * share, withheld * share
    in_all, lasting = in_steps + parts["data"], 1 - redone - rolled_back
    parts |= {"useful": in_steps * lasting, "data": parts["data"] * lasting}
    parts |= {"redone": in_all * redone, "rolled_back": in_all * rolled_back, "not_running": span.suspended}
    parts[_part_of_the_last_stretch(span, step)] += attempt.waiting
    if span.before is not None:
        parts["other" if span.is_in_the_same_process else "not_running"] += attempt.began - span.before.end
    return {part: max(seconds, 0.0) for part, seconds in parts.items()}


def _part_of_the_last_stretch(span: Span, step: float | None) -> str:
    attempt = span.attempt
    is_in_a_step, has_crashed = attempt.activity in SECTIONS, attempt.has_crashed and not span.is_live
    if has_crashed and attempt.cause == "hang":
        return "hangs"
    if not is_in_a_step:
        return _PART_OF.get(attempt.activity, "other")
    if not span.taken or step is None:
        return "start_up"
    if attempt.waiting > max(_STEPS_OF_A_HANG * step, _SHORTEST_HANG) and attempt.cause != "finished":
        return "hangs"
    return "redone" if has_crashed else _PART_OF.get(attempt.activity, "useful")


def _seconds_lost(ended: Span, before: dict[str, float], after: dict[str, float]) -> float | None:
    if ended.cost is None:
        return None
    return round(before["redone"] + before["hangs"] + after["not_running"] + after["start_up"] + after["loads"], 3)


def _stop(span: Span, seconds_lost: float | None) -> Stop:
    attempt = span.attempt
    return Stop(
        time=_as_text(span.end),
        cause=attempt.cause,
        step=None if attempt.first_step is None else attempt.step,
        step_is_exact=attempt.is_exact or attempt.cause != "kill",
        activity=attempt.phase,
        ranks=attempt.ranks,
        message=redacted(attempt.message) or _KILLED_TOO_SOON * (attempt.cause == "kill" and attempt.was_signalled),
        steps_lost=span.cost,
        seconds_lost=seconds_lost,
    )


def _as_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")
