"""The SLURM recipe on a real cluster of one node. It needs root, and Debian's packages of SLURM.

The cluster lives in a network namespace that has only a loopback device, so nothing else can reach it.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import launched_job, programs
from tests.support.running import assert_same, incidents

CONFIG = """
ClusterName=ballast
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES GraceTime=120 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
SCRIPT = """#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=2 --requeue --open-mode=append --time={minutes}
srun {command}
"""


def slurm(folder):
    if missing := [tool for tool in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(tool)]:
        sys.exit(
            f"{missing[0]} is not installed. As root: apt-get install slurmctld slurmd slurm-client munge iproute2"
        )
    subprocess.run(["unshare", "--net", sys.executable, "-m", __name__, folder], check=True)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def wait_until(condition, seconds=300):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "The cluster did not get there in time."
        time.sleep(0.5)


@contextmanager
def cluster(folder):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # SLURM's resolver gives no address on a host that has only 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
    os.environ.update(programs.environment(), SLURM_CONF=str(folder / "slurm.conf"))
    subprocess.run(["mungekey", f"--keyfile={folder}/munge.key"], check=True)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    with ExitStack() as daemons, (folder / "daemons.log").open("w") as log:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemons.callback(daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            wait_until((folder / "munge.socket").exists, 20)
        wait_until(lambda: output_of("sinfo", "--noheader", "--partition=all", "--format=%T") == "idle", 60)
        yield


def warn(job):
    output_of("scancel", "--signal=USR1", job)


def preempt(_):
    output_of("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def warn_and_cancel(job):
    warn(job)
    output_of("scancel", job)


def run_job(folder, scenario, *, minutes=10, disturb=None, with_preemption=True, state="COMPLETED"):
    """Returns how often SLURM has restarted it."""
    folder.mkdir()
    command = [sys.executable, *launched_job.command("ddp", folder, scenario, with_preemption=with_preemption)]
    (folder / "job.sh").write_text(SCRIPT.format(minutes=minutes, command=shlex.join(command)))
    job = output_of("sbatch", "--parsable", f"--output={folder}/output", folder / "job.sh")

    def field(name):
        return output_of("squeue", "--noheader", "--states=all", f"--Format={name}", f"--jobs={job}")

    try:
        if disturb:
            wait_until((folder / "step=4.ckpt").exists)
            disturb(job)
        wait_until(lambda: field("State") in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED"))
        assert field("State") == state, (folder / "output").read_text()[-8000:]
        return int(field("RestartCnt"))
    finally:
        output_of("scancel", job)


def check(folder):
    whole, stock = folder / "whole", folder / "auto-requeue"
    assert run_job(whole, "healthy") == 0
    for name, cause, options in [
        ("signal", "SIGUSR1", {"disturb": warn}),
        ("preemption", "SIGTERM", {"disturb": preempt}),
        ("time-limit", "The time limit", {"minutes": 1}),
    ]:
        assert run_job(folder / name, "slow", **options) == 1
        (stop,) = [each for each in incidents(folder / name) if each["kind"] == "preemption"]
        assert cause in stop["message"]
        assert_same(launched_job.result(folder / name), launched_job.result(whole), 0)
        print(f"{name}: requeued at step {stop['step']}, and equal to the bit", flush=True)
    assert run_job(folder / "cancelled", "slow", disturb=warn_and_cancel, state="CANCELLED") == 0
    assert [kind for kind, _ in launched_job.stops(folder / "cancelled")] == ["preemption"]
    print("cancelled: saved, and not requeued", flush=True)
    assert run_job(stock, "slow", disturb=warn, with_preemption=False) == 1
    assert_same(launched_job.result(stock), launched_job.result(whole), 0)
    print(f"Lightning's own auto-requeue: equal to the bit, on {output_of('sinfo', '--version')}")


if __name__ == "__main__":
    with cluster(Path(sys.argv[1])):
        check(Path(sys.argv[1]))
