"""What `Preemption` asks of SLURM. Outside a job, neither function does anything."""

import os
import subprocess

from lightning_ballast import log

_COMMAND_SECONDS = 60


def end_time() -> float | None:
    """The job's end, as `time.time` would give it. SLURM has put that in the environment only since 23.02."""
    if (job := _job()) is None:
        return None
    text = os.environ.get("SLURM_JOB_END_TIME") or _run(
        ["squeue", "--noheader", "--format=%e", f"--jobs={job}"], "To stop in time, pass `time_limit`."
    )
    return float(text) if text.isdigit() else None


def requeue() -> None:
    if (job := _job()) is not None:
        _run(["scontrol", "requeue", job], "The checkpoint is whole, so submit the job again.")


def _job() -> str | None:
    """The plain id of one task in an array stands for the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _run(command: list[str], way_out: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_COMMAND_SECONDS, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(f"`{' '.join(command)}` failed: {str(getattr(error, 'stderr', '') or error).strip()}. {way_out}")
        return ""
