"""Real signals to one rank, and the surroundings of a SLURM job."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from lightning_ballast.testing import Workers
from tests.support.plugin import quietly
from tests.support.running import at, from_all_ranks, rank


def last_rank():
    return dist.get_world_size() - 1 if dist.is_initialized() else 0


def signalling(hook, step, number=signal.SIGTERM, victim=None):
    """A callback that signals one rank, by default the last, the first time that the hook runs at that step."""
    unsent = [number]

    def send(trainer, _):
        is_victim = rank() == (last_rank() if victim is None else victim)
        if unsent and is_victim and trainer.global_step == step and not trainer.sanity_checking:
            os.kill(os.getpid(), unsent.pop())

    return at(hook, send)


def in_sessions(ranks, function, *args):
    """Runs it on new ranks. Each leads a session, so that it can have its whole process group signalled."""
    with Workers(ranks) as workers:
        workers.run(os.setsid)
        return workers.run(quietly, function, {}, args)


def from_outside(script):
    """Starts a shell that stands for the launcher. `$1` is this rank, which leads its session."""
    assert os.getsid(0) == os.getpid()
    return subprocess.Popen(["bash", "-c", script, "launcher", str(os.getpid())], start_new_session=True)


def set_slurm_status(folder, state="RUNNING", reason="None", end="NONE", preempted="N/A"):
    """What `squeue` says from now on. The form is that of a real SLURM 22.05."""
    (new := folder / f"status-{rank()}").write_text(f"{state}|{reason}|{end}|{preempted}|\n")
    new.replace(folder / "status")


@contextmanager
def in_a_slurm_job(folder, version="22.05.8", **variables):
    """Its `scontrol` only notes its calls, which the result gives. `ci/endurance slurm` has a real one."""
    (tools := folder / f"bin-{rank()}").mkdir()
    (tools / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {folder}/calls\n')
    (tools / "squeue").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec echo slurm {version}\n'
        f"echo asked >> {folder}/questions\ncat {folder}/status\n"
    )
    set_slurm_status(folder, end=variables.get("JOB_END_TIME", "NONE"))
    for tool in tools.iterdir():
        tool.chmod(0o755)

    def calls():
        from_all_ranks(None)
        return (folder / "calls").read_text().splitlines() if (folder / "calls").exists() else []

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tools), prepend=os.pathsep)
        for name, value in ({"JOB_ID": 7} | variables).items():
            patch.setenv(f"SLURM_{name}", str(value))
        yield calls
