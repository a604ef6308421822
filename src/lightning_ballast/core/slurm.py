"""What a run asks of SLURM when it is about to stop."""

import math
import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lightning_ballast import log
from lightning_ballast.signals import blocked

_POLL_SECONDS = 300.0
_QUESTION_SECONDS, _LAST_QUESTION_SECONDS, _REQUEUE_SECONDS = 20, 5, 60
_FAILURES = (OSError, subprocess.SubprocessError, ValueError)


@dataclass(frozen=True)
class _Status:
    state: str
    reason: str
    end: float
    was_preempted: bool


def is_in_a_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


class EndTime:
    """The job's end, as `time.time` would give it. A new time limit, a suspension or a preemption moves it."""

    def __init__(self) -> None:
        # The variable exists since SLURM 23.02, and keeps the value that it had at the start.
        text = os.environ.get("SLURM_JOB_END_TIME", "")
        self._end = float(text) if text.isdecimal() else math.inf
        if self._end == math.inf:
            try:
                self._end = _status(_QUESTION_SECONDS).end
            except _FAILURES as error:
                log.warning(f"`squeue` failed: {_cause(error)}. To stop in time, pass `time_limit`.")

    def comes_before(self, moment: float) -> bool:
        """Whether the job ends by then. It asks SLURM only if the last answer says yes, so no ordinary step waits."""
        if self._end <= moment:
            self._update(_LAST_QUESTION_SECONDS)
        return self._end <= moment

    @contextmanager
    def kept_current(self) -> Iterator[None]:
        """Asks SLURM now and then inside the block, to notice an end that has come closer."""
        stop = threading.Event()

        def poll() -> None:
            while not stop.wait(_POLL_SECONDS):
                self._update(_QUESTION_SECONDS)

        (thread := threading.Thread(target=poll, name="ballast-slurm", daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)

    def _update(self, seconds: float) -> None:
        with suppress(*_FAILURES):  # The last answer holds.
            self._end = _status(seconds).end


def requeue(*, after_sigterm: bool) -> None:
    """Puts the job back in the queue, unless it was cancelled, or will get there anyway."""
    try:
        is_wanted = _needs_a_requeue(_status(_QUESTION_SECONDS), after_sigterm=after_sigterm)
    except _FAILURES:
        is_wanted = not after_sigterm
    try:
        if is_wanted:
            _run(["scontrol", "requeue", _job()], _REQUEUE_SECONDS)
    except _FAILURES as error:
        log.warning(
            f"`scontrol requeue {_job()}` failed: {_cause(error)}. The checkpoint is whole, so submit the job again."
        )


def was_cancelled() -> bool:
    """Whether the job is ending for no reason of SLURM's own."""
    with suppress(*_FAILURES):
        status = _status(_QUESTION_SECONDS)
        return status.state != "RUNNING" and status.reason != "TimeLimit" and not status.was_preempted
    return False


def _needs_a_requeue(status: _Status, *, after_sigterm: bool) -> bool:
    """Tells a preempted job from a cancelled one. SIGTERM alone does not, and `scontrol` would requeue either."""
    if status.state != "RUNNING":  # It was cancelled, has been requeued already, or has run out of time.
        return status.reason == "TimeLimit"
    # Before 24.05, a preempted job that exits within its grace time just counts as ended.
    return not after_sigterm or (status.was_preempted and _version() < (24, 5))


def _status(seconds: float) -> _Status:
    fields = "--Format=State:|,Reason:|,EndTime:|,PreemptTime:|"
    answer = _run(["squeue", "--noheader", "--states=all", fields, f"--jobs={_job()}"], seconds)
    state, reason, end, preempted, *_ = (field.strip() for field in answer.split("|"))
    return _Status(state, reason, float(end) if end.isdecimal() else math.inf, preempted.isdecimal())


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _run(["squeue", "--version"], _QUESTION_SECONDS))))


def _job() -> str:
    """The job's id. A task in an array needs its index, since its plain id may stand for the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _run(command: list[str], seconds: float) -> str:
    # Variables such as SQUEUE_PARTITION are the user's filters, and could hide the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "%s"
    with blocked({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}):  # SLURM signals every process of the job.
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=seconds, check=True
        ).stdout


def _cause(error: Exception) -> str:
    return str(getattr(error, "stderr", "") or error).strip()
