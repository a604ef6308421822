"""Runs the measures of docs/performance.md."""

import argparse
import platform
import re
from pathlib import Path

import torch

from ci.measures import speed
from lightning_ballast.testing import Workers


def main():
    parser = argparse.ArgumentParser(prog="ci/benchmarks")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(speed.MEASURES))
    options = parser.parse_args()
    if unknown := set(options.measures) - set(speed.MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and a CUDA build of torch")
    ranks = min(2, torch.cuda.device_count()) if options.cuda else 2
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = (
        torch.cuda.get_device_name()
        if options.cuda
        else f"{processor[1] if processor else platform.machine()}, one thread a rank"
    )
    print(f"{hardware}; torch {torch.__version__}; {ranks} ranks in parallel runs\n")
    print("| Measure | Target | Result | Figures |\n|---|---|---|---|")

    def run(function, *args, ranks=ranks):
        """In new processes each time, so that no run inherits another's memory."""
        with Workers(
            ranks, timeout=None, backend="nccl" if options.cuda else "gloo", collective_timeout=600
        ) as workers:
            return workers.run(speed.quietly, function, "cuda" if options.cuda else "cpu", *args)

    for name in options.measures or [name for name in speed.MEASURES if options.cuda or name != "offload"]:
        for row in speed.MEASURES[name](run):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
