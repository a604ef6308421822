"""Real signals to one rank, and the surroundings of a SLURM job."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch.distributed as dist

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


@contextmanager
def in_a_slurm_job(folder, **variables):
    """Its `scontrol` only notes its calls, which the result gives. `ci/endurance slurm` has a real one."""
    (tools := folder / f"bin-{rank()}").mkdir()
    (tools / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {folder}/calls\n')
    (tools / "squeue").write_text("#!/bin/sh\necho NONE\n")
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
