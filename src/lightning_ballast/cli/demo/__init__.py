"""`ballast demo`: trains a small language model with EMA and adaptive clipping, stops halfway, and resumes."""

import argparse
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lightning_ballast import arguments
from lightning_ballast.cli import figures
from lightning_ballast.cli.demo import plot
from lightning_ballast.cli.demo.data import GLOBAL_BATCH, read_text
from lightning_ballast.cli.demo.faults import FEWEST_STEPS
from lightning_ballast.cli.demo.job import Job, train
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.testing import ENGINES, Workers
from lightning_ballast.testing.engines import check_can_run


def add_command(commands: Any) -> None:
    summary = "train a small byte-level transformer with EMA and adaptive clipping, stop halfway, and resume"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--engine", choices=ENGINES, default="ddp", metavar="NAME", help="%(choices)s (default: ddp)")
    parser.add_argument("--ranks", metavar="N", help="processes (default: 2, and 1 for single)")
    parser.add_argument("--steps", metavar="N", default=400, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--data", metavar="FILE", type=Path, help="any text file (default: the Python manual)")
    parser.add_argument("--cpu", action="store_true", help="stay on the CPU even if there are GPUs")
    parser.add_argument("--seed", metavar="N", default=0, help="of the weights and the batches (default: 0)")
    parser.add_argument("--faults", action="store_true", help="compare a clean, an unprotected and a protected run")
    parser.add_argument(
        "--plot", metavar="PNG", type=Path, default="faults.png", help="of --faults (default: faults.png)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    gpus = 0 if options.cpu else torch.cuda.device_count()
    ranks = _ranks(options.engine, options.ranks, gpus)
    steps = arguments.whole_number("--steps", options.steps, at_least=FEWEST_STEPS if options.faults else 2)
    seed = arguments.whole_number("--seed", options.seed, at_least=0) % 2**31
    if options.faults:
        figures.check_can_draw(options.plot, "--faults")
    on_gpus = gpus >= ranks
    check_can_run(options.engine, on_cpu=not on_gpus)
    text = read_text(options.data)
    print(
        f"Training on {len(text):,} bytes of {options.data or 'the Python manual'} for {steps} steps: "
        f"{options.engine}, {ranks} rank{'s' * (ranks > 1)}, {'CUDA' if on_gpus else 'CPU'}.",
        flush=True,
    )
    workers = Workers(ranks, timeout=None, backend="nccl" if on_gpus else "gloo", collective_timeout=300)
    with tempfile.TemporaryDirectory(prefix="ballast-demo-") as folder, workers:
        job = Job(options.engine, "cuda" if on_gpus else "cpu", text, steps, Path(folder), seed)
        if options.faults:
            _compare_under_faults(workers, job, options.plot)
        else:
            _stop_and_resume(workers, job)


def _stop_and_resume(workers: Workers, job: Job) -> None:
    checkpoint = workers.run(train, job, stop_at=job.steps // 2)[0].checkpoint
    print(f"Stopped at step {job.steps // 2}. A new model and Trainer resume from the checkpoint.", flush=True)
    result = workers.run(train, job, stop_at=job.steps, resume_from=checkpoint)[0]
    print(f"Steps clipped:                   {result.clipped:.1%}")
    print(f"Steps skipped, and rollbacks:    {result.skips}, {result.rollbacks}")
    print(f"Validation perplexity, live:     {result.live:.4f}")
    print(f"Validation perplexity, averaged: {result.averaged:.4f}")


def _compare_under_faults(workers: Workers, job: Job, picture: Path) -> None:
    runs = {}
    for name in ("clean", "unprotected", "protected"):
        variant = replace(
            job, folder=job.folder / name, faults=name != "clean", protected=name == "protected", title=name
        )
        runs[name] = workers.run(train, variant, stop_at=job.steps)
    validation = {name: math.log(ranks[0].averaged) for name, ranks in runs.items()}
    for name, (result, *_) in runs.items():
        line = f"Validation loss, {name + ':':<13}{validation[name]:.4f}"
        if name != "clean" and math.isfinite(validation[name]):
            line += f" ({validation[name] / validation['clean'] - 1:+.1%})"
        if name == "protected":
            line += f", after {result.skips} skips and {result.rollbacks} rollback{'s' * (result.rollbacks != 1)}"
        print(line)
    curves = {
        name: [fmean(step) for step in zip(*(rank.losses for rank in ranks), strict=True)]
        for name, ranks in runs.items()
    }
    plot.draw(picture, curves, validation)
    print(f"The loss curves are in {picture}.")


def _ranks(engine: str, asked: str | None, gpus: int) -> int:
    if asked is None:
        return 1 if engine == "single" or gpus == 1 else 2
    ranks = arguments.whole_number("--ranks", asked, at_least=1)
    if engine == "single" and ranks > 1:
        raise ConfigurationError(f"The engine 'single' has one rank; got --ranks {ranks}. Try `--engine ddp`.")
    if GLOBAL_BATCH % ranks:
        divisors = ", ".join(str(count) for count in range(1, GLOBAL_BATCH + 1) if GLOBAL_BATCH % count == 0)
        raise ConfigurationError(f"{ranks} ranks cannot share a batch of {GLOBAL_BATCH}. Set --ranks to {divisors}.")
    return ranks
