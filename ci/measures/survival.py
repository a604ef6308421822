"""One job meets a preemption, a hang and a kill, and torchrun restarts it after each."""

import subprocess
import sys
import time

import torch.distributed as dist

from tests.support import launched_job, programs
from tests.support.running import assert_same
from tests.support.watching import simulate

STOPS = [("preemption", 7), ("hang", 13), ("hang", 19)]


def torchrun(engine, folder, scenario):
    """Returns the seconds that it took."""
    folder.mkdir(parents=True)
    launch = (
        "--nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    start = time.monotonic()
    job = subprocess.run(
        [*command, *launched_job.command(engine, folder, scenario)],
        env=programs.environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert job.returncode == 0, job.stderr[-8000:]
    assert scenario != "survival" or "exitcode: -9" in job.stderr, "No rank was killed."
    return time.monotonic() - start


def survival(folder):
    for engine in ("ddp", "fsdp2", "zero3"):
        whole, troubled = folder / engine / "whole", folder / engine / "troubled"
        seconds = [torchrun(engine, whole, "healthy"), torchrun(engine, troubled, "survival")]
        assert not launched_job.stops(whole)
        # The killed rank gets an incident too, unless torchrun ends its peer first.
        assert launched_job.stops(troubled) in (STOPS[:2], STOPS), launched_job.stops(troubled)
        assert_same(launched_job.result(troubled), launched_job.result(whole), 0)
        print(f"{engine}: equal to the bit, in {seconds[1]:.0f} s against {seconds[0]:.0f} s", flush=True)


def store_traffic(folder):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    for size in (64, 256, 1024):
        start = time.monotonic()
        requests, finding = simulate(store, size, stuck=size - 3)
        assert finding.ranks == [size - 3]
        print(f"{size} ranks: {requests} requests, in {time.monotonic() - start:.2f} s")
