"""`ballast demo`: a run that is preempted, and goes on with another engine, ends where the undisturbed one does."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lightning_ballast import arguments
from lightning_ballast.callbacks.averaging.loading import load_averaged
from lightning_ballast.checkpoint.latest import latest_checkpoint
from lightning_ballast.cli import figures
from lightning_ballast.cli.demo.faults import FEWEST_STEPS, corruption_step, draw, nan_steps
from lightning_ballast.cli.demo.job import Job, keep_quiet, train, train_until_preempted
from lightning_ballast.cli.demo.model import GLOBAL_BATCH, Windows, read_text, split
from lightning_ballast.cli.incidents import table
from lightning_ballast.cli.incidents.reading import read_history, read_run
from lightning_ballast.cli.printing import counted
from lightning_ballast.cli.report.account import Report, account_for
from lightning_ballast.cli.report.text import lines
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.testing import ENGINES, Workers
from lightning_ballast.testing.engines import check_can_run


def add_command(commands: Any) -> None:
    summary = "train a small transformer, preempt it, resume on another engine, and compare with an undisturbed run"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--engine", choices=ENGINES, default="ddp", metavar="NAME", help="%(choices)s (default: ddp)")
    parser.add_argument("--ranks", metavar="N", help="processes (default: 2, and 1 for single)")
    parser.add_argument(
        "--resume-engine", choices=ENGINES, metavar="NAME", help="after the preemption (default: fsdp1, or else ddp)"
    )
    parser.add_argument("--resume-ranks", metavar="N", help="after the preemption (default: 4 after 2)")
    parser.add_argument("--steps", metavar="N", default=400, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--data", metavar="FILE", type=Path, help="any text file (default: the Python manual)")
    parser.add_argument("--cpu", action="store_true", help="stay on the CPU even if there are GPUs")
    parser.add_argument("--seed", metavar="N", default=0, help="of the weights and the batches (default: 0)")
    parser.add_argument("--faults", action="store_true", help="compare a clean, an unprotected and a protected run")
    parser.add_argument(
        "--plot", metavar="PNG", type=Path, default="faults.png", help="of --faults (default: faults.png)"
    )
    parser.set_defaults(run=run)


@dataclass(frozen=True)
class _Cluster:
    engine: str
    ranks: int
    on_gpus: bool

    def __str__(self) -> str:
        return f"{self.engine}, {self.ranks} rank{'s' * (self.ranks > 1)}, {'CUDA' if self.on_gpus else 'CPU'}"

    @contextmanager
    def started(self) -> Iterator[Workers]:
        backend = "nccl" if self.on_gpus else "gloo"
        with Workers(self.ranks, timeout=None, backend=backend, collective_timeout=300) as workers:
            workers.run(keep_quiet)
            yield workers


def run(options: argparse.Namespace) -> None:
    first, second = _clusters(options)
    steps = arguments.whole_number("--steps", options.steps, at_least=FEWEST_STEPS if options.faults else 2)
    seed = arguments.whole_number("--seed", options.seed, at_least=0) % 2**31
    if options.faults:
        figures.check_can_draw(options.plot, "--faults")
    text = read_text(options.data)
    print(
        f"Training on {len(text):,} bytes of {options.data or 'the Python manual'} for {steps} steps, shuffled and "
        f"with dropout: {first}.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="ballast-demo-") as folder:
        micro_batch = GLOBAL_BATCH // math.lcm(first.ranks, second.ranks)
        job = Job(first.engine, "cuda" if first.on_gpus else "cpu", text, steps, micro_batch, Path(folder), seed)
        if options.faults:
            with first.started() as workers:
                _compare_under_faults(workers, job, options.plot)
        else:
            _preempt_and_move(first, second, job)


def _preempt_and_move(first: _Cluster, second: _Cluster, job: Job) -> None:
    calm, troubled = job.folder / "undisturbed", job.folder / "preempted"
    epoch, stop = len(Windows(split(job.text)[0])) // GLOBAL_BATCH, job.steps // 2
    stop -= stop % epoch == 0
    with first.started() as workers:
        undisturbed = workers.run(train, replace(job, folder=calm, title="undisturbed"))[0]
        workers.run(train_until_preempted, replace(job, folder=troubled, title="preempted  "), stop)
    print(
        f"SIGTERM reached rank {first.ranks - 1} in step {stop}, {stop % epoch} steps into an epoch of {epoch:,}. "
        f"The run goes on with {second}.",
        flush=True,
    )
    with second.started() as workers:
        resumed = workers.run(train, replace(job, folder=troubled, title="resumed    ", engine=second.engine))[0]
    print(f"Steps clipped:                   {resumed.clipped:.1%}")
    print(f"Validation perplexity, live:     {resumed.live:.4f}, and undisturbed {undisturbed.live:.4f}")
    print(f"Validation perplexity, averaged: {resumed.averaged:.4f}, and undisturbed {undisturbed.averaged:.4f}")
    distance = _relative_distance(troubled, calm)
    print(f"The averaged weights end {distance:.1e} of their norm away from the undisturbed run's.")
    _show(account_for(read_run(troubled).runs), "preempted")


def _show(report: Report, run: str) -> None:
    print(f"\nThis is what `ballast report` says of the {run} run.\n", *lines(report), sep="\n")


def _relative_distance(folder: Path, reference: Path) -> float:
    weights, expected = (load_averaged(str(latest_checkpoint(each))) for each in (folder, reference))
    found, wanted = (torch.cat([each[name].flatten() for name in expected]).double() for each in (weights, expected))
    return float((found - wanted).norm() / wanted.norm())


def _compare_under_faults(workers: Workers, job: Job, picture: Path) -> None:
    runs = {}
    for name in ("clean", "unprotected", "protected"):
        variant = replace(
            job, folder=job.folder / name, faults=name != "clean", protected=name == "protected", title=f"{name:<11}"
        )
        runs[name] = workers.run(train, variant)
    nans = ", ".join(map(str, nan_steps(job.steps)))
    print(f"\nOn the last rank, the MLP weights blew up in step {corruption_step(job.steps)}, and `embed` gave NaN in")
    print(f"steps {nans}. The protected run has found:\n")
    print(*table.lines(read_history(job.folder / "protected").runs), "", sep="\n")
    validation = {name: math.log(ranks[0].averaged) for name, ranks in runs.items()}
    report = account_for(read_run(job.folder / "protected").runs)
    for name in runs:
        line = f"Validation loss, {name + ':':<13}{validation[name]:.4f}"
        if name != "clean" and math.isfinite(validation[name]):
            line += f" ({validation[name] / validation['clean'] - 1:+.1%})"
        if name == "protected":
            counts = (counted(report.incidents.get(kind, 0), kind) for kind in ("skip", "rollback"))
            line += f", after {' and '.join(counts)}"
        print(line)
    curves = {
        name: [fmean(step) for step in zip(*(rank.losses for rank in ranks), strict=True)]
        for name, ranks in runs.items()
    }
    draw(picture, curves, validation)
    print(f"The loss curves are in {picture}.")
    _show(report, "protected")


def _clusters(options: argparse.Namespace) -> tuple[_Cluster, _Cluster]:
    """The set-ups before and after the preemption. Both use GPUs, or neither does."""
    gpus = 0 if options.cpu else torch.cuda.device_count()
    ranks = _ranks(options.engine, "--ranks", options.ranks, 1 if gpus == 1 else 2)
    if options.faults and (options.resume_engine or options.resume_ranks):
        raise ConfigurationError("--faults does not preempt the run. Remove --resume-engine and --resume-ranks.")
    engine, later_ranks = options.engine, ranks
    if not options.faults:
        engine = options.resume_engine or ("ddp" if options.engine == "fsdp1" else "fsdp1")
        can_double = ranks <= 2 and not ranks <= gpus < 2 * ranks
        later_ranks = _ranks(
            engine, "--resume-ranks", options.resume_ranks, 2 * ranks if can_double else ranks // 2 or 1
        )
    on_gpus = gpus >= max(ranks, later_ranks)
    for each in (options.engine, engine):
        check_can_run(each, on_cpu=not on_gpus)
    return _Cluster(options.engine, ranks, on_gpus), _Cluster(engine, later_ranks, on_gpus)


def _ranks(engine: str, flag: str, asked: str | None, default: int) -> int:
    if asked is None:
        return 1 if engine == "single" else default
    ranks = arguments.whole_number(flag, asked, at_least=1)
    if engine == "single" and ranks > 1:
        raise ConfigurationError(f"The engine 'single' has one rank; got {flag} {ranks}. Try the engine 'ddp'.")
    if GLOBAL_BATCH % ranks:
        divisors = ", ".join(str(count) for count in range(1, GLOBAL_BATCH + 1) if GLOBAL_BATCH % count == 0)
        raise ConfigurationError(f"{ranks} ranks cannot share a batch of {GLOBAL_BATCH}. Set {flag} to {divisors}.")
    return ranks
