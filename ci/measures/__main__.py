"""Runs the measures of the section "Speed" in docs/evidence.md."""

import argparse
import math
import os
import platform
import re
import sys
import time
from pathlib import Path

import torch

from ci.measures import fitting, host, models, peers, resuming, saving, speed, stages, streaming, transformer
from lightning_ballast import BallastError
from lightning_ballast.testing import RankFailure, Workers
from lightning_ballast.testing.engines import check_can_run

MEASURES = {
    measure.__name__: measure
    for measure in (
        *(host.host, host.snapshot, transformer.transformer, speed.ema, speed.clip, speed.swap),
        *(speed.freeze, speed.scaling, stages.stages, speed.rebuild, resuming.resume, saving.save),
        streaming.stream,
    )
}
GPU_ORDER = ("transformer", "host", "snapshot", "ema", "clip", "swap", "freeze", "scaling")
"""The most telling come first, since the time may run out."""


class Runner:
    """Calls a function on the ranks, in new processes each time, so that no run inherits another's memory."""

    def __init__(self, device, seconds):
        self.device, self.deadline = device, time.monotonic() + seconds
        self.ranks = min(2, torch.cuda.device_count()) if device == "cuda" else 2
        self.left_out = {}

    def __call__(self, function, *args, ranks=None):
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        timeout, backend = seconds if math.isfinite(seconds) else None, "nccl" if self.device == "cuda" else "gloo"
        with Workers(ranks or self.ranks, timeout=timeout, backend=backend, collective_timeout=600) as workers:
            try:
                return workers.run(fitting.quietly, function, self.device, *args)
            except RankFailure:
                if time.monotonic() >= self.deadline:
                    raise TimeoutError from None
                raise

    def has(self, engine):
        try:
            check_can_run(engine, on_cpu=self.device == "cpu")
        except BallastError as error:
            self.left_out[f"the engine {engine}"] = str(error)
            return False
        return True


def parse():
    parser = argparse.ArgumentParser(prog="ci/benchmarks")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's measures with tiny models")
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out what does not finish in this time")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and a CUDA build of torch")
    if not options.measures:
        options.measures = (
            GPU_ORDER if options.cuda or options.rehearse else [m for m in MEASURES if m != "transformer"]
        )
    return options


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{processor[1] if processor else platform.machine()}, one thread a rank"


def main():
    options = parse()
    run, failed = Runner("cuda" if options.cuda else "cpu", options.seconds), False
    run.left_out |= {f"the peer {label}": "It is not installed." for label in peers.missing()}
    if options.rehearse:
        os.environ[models.SHRINK] = "1"
        print("This is a rehearsal with tiny models, so its figures mean nothing.")
    print(f"{hardware(run.device)}; torch {torch.__version__}; {run.ranks} ranks in parallel runs\n")
    print("| Measure | Target | Result | Figures |\n|---|---|---|---|")
    for name in options.measures:
        try:
            for row in MEASURES[name](run):
                print(f"| {' | '.join(row)} |", flush=True)
        except TimeoutError:
            run.left_out[f"the rest of `{name}`"] = "The time ran out."
        except RankFailure as failure:  # The other measures may still run, and time on a GPU is scarce.
            print(f"`{name}` failed. {failure}", file=sys.stderr)
            failed = True
    for what, why in run.left_out.items():
        print(f"Left out {what}. {why}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
