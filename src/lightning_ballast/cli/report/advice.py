"""The one thing to try, for the part of the time that is furthest above its usual share."""

from collections.abc import Mapping

_SHORTEST_RUN = 10.0
"""The seconds of useful steps below which the shares say little."""
_ADVICE = {
    ("data",): (0.1, "Training waits for data", "Give the loader more workers, or prepare the samples beforehand."),
    ("validation",): (0.2, "Validation takes", "Validate less often, or on fewer batches."),
    ("saves",): (0.03, "Saves take", "Save less often, and let `Checkpoints` make all saves, in the background."),
    ("redone",): (0.03, "Redone steps take", "Save more often, or have the scheduler send a signal before it kills."),
    ("rolled_back",): (0.03, "Bad steps take", "`ballast incidents` shows which rank, sample or module recurs."),
    ("hangs",): (0.03, "Hangs take", "A `Watchdog` with a lower `floor` or `timeout` ends them sooner."),
    ("not_running",): (0.1, "The job is down", "Have the launcher restart it at once, as with `--max-restarts`."),
    ("start_up", "loads"): (0.1, "Starting takes", "Cache what the job prepares and compiles, or ask for longer jobs."),
}
"""For some parts: the share that calls for advice, the words before the share, and the advice."""


def advice_for(seconds: Mapping[str, float], restarts: int) -> str | None:
    if seconds["useful"] + seconds["data"] + seconds["redone"] < _SHORTEST_RUN:
        return None
    wall = sum(seconds.values())
    shares = {parts: sum(seconds[part] for part in parts) / wall for parts in _ADVICE}
    if not restarts:  # A single start-up weighs less with each step.
        del shares["start_up", "loads"]
    if not (high := [parts for parts, share in shares.items() if share > _ADVICE[parts][0]]):
        return None
    largest = max(high, key=lambda parts: shares[parts] - _ADVICE[parts][0])
    _, finding, remedy = _ADVICE[largest]
    return f"{finding} {shares[largest]:.0%} of the time. {remedy}"
