"""Where the time of a training step goes, and which rank holds the others up."""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import BallastCallback
from lightning_ballast.rules.stragglers import delays
from lightning_ballast.step import Section, Step
from lightning_ballast.step.reporting import log_now, logger_step
from lightning_ballast.step.stopwatch import CudaStopwatch, Stopwatch
from lightning_ballast.step.timing_hooks import GATHER, pausing_for_validation, timing_fetches, timing_gathers
from lightning_ballast.step.training_data import batch_length
from lightning_ballast.strategy import Adapter, data_share

SECTIONS = ("data", "forward", "backward", "optimizer", "other")
_COLUMNS = (*SECTIONS, GATHER, "samples")
_SAMPLED_STEPS = 5
"""Gathers are timed in this many steps of each lap, since a large model has hundreds."""


@dataclass
class Timings:
    """Means over the ranks and the steps so far. A step includes all its micro-batches."""

    steps: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SECTIONS, 0.0))
    """For one step, by section."""
    samples: float = 0.0
    """In one step, on all ranks together."""
    slow_ranks: dict[int, str] = field(default_factory=dict)
    """The ranks that were named as slow, each with the section in which it lost its time."""


class StepTimer(BallastCallback):
    """Splits each step into data wait, forward, backward, optimizer and the rest. Validation is left out.

    Args:
        every_n_steps: The steps in a lap. After each lap the ranks compare their times, and the means are logged.
        slow_share: A rank is slow in a lap if it holds the others up by more than this share of a step.
        slow_laps: It is named once it has been slow in this many laps in a row.
        batch_size: Counts the samples, or tokens, in a batch. By default, its graphs or its first tensor's rows.
        clock: Returns seconds. By default `time.perf_counter`, or events on CUDA.

    Attributes:
        timings: The `Timings` of the latest `fit`, the same on all ranks.
    """

    def __init__(
        self,
        every_n_steps: arguments.Count = 50,
        *,
        slow_share: float = 0.1,
        slow_laps: arguments.Count = 3,
        batch_size: Callable[[Any], int] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, at_least=1)
        self.slow_share = arguments.number("slow_share", slow_share, above=0, below=1)
        self.slow_laps = arguments.whole_number("slow_laps", slow_laps, at_least=1)
        self.batch_size = arguments.function("batch_size", batch_size)
        self.clock = arguments.function("clock", clock)
        self.timings = Timings()
        self._run: _Run | None = None

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if trainer.state.fn != "fit":
            return
        on_cuda = self.clock is None and adapter.group.device.type == "cuda"
        stopwatch = (CudaStopwatch if on_cuda else Stopwatch)(self.clock or time.perf_counter)
        self.timings, self._run = Timings(), _Run(stopwatch)
        run = self._run
        run.hooks.enter_context(timing_fetches(trainer, stopwatch))
        run.hooks.enter_context(pausing_for_validation(trainer, stopwatch))
        if adapter.group.size > 1:
            run.hooks.enter_context(timing_gathers(adapter.waits(), stopwatch, lambda: run.lap_steps < _SAMPLED_STEPS))

    @override
    def enter(self, section: Section) -> None:
        if self._run is not None and not self._trainer.evaluating:
            self._run.stopwatch.switch(section)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.enter("other")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._run is not None:
            self._run.samples += self.batch_size(batch) if self.batch_size else batch_length(batch) or 0

    @override
    def settle(self, applied: list[Step]) -> None:
        run = self._run
        assert run is not None
        if self._running.step_is_open and self._running.automatic:
            return
        run.steps += 1
        run.lap_steps += 1
        if run.lap_steps == self.every_n_steps:
            self._end_lap(run)
        while run.later and run.later[0][0] <= run.steps:
            run.later.popleft()[1]()

    @override
    def end_training(self) -> None:
        if (run := self._run) is None:
            return
        if run.lap_steps:
            self._end_lap(run)
        while run.later:
            run.later.popleft()[1]()
        if self.timings.steps:
            log.info(_table(self.timings))

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        if self._run is not None:
            self._run.hooks.close()
            self._run = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None}

    def _end_lap(self, run: "_Run") -> None:
        """Each stage waits until the device is long done with the one before. All ranks wait equally many steps."""
        read, steps, samples, at = run.stopwatch.cut(), run.lap_steps, run.samples, logger_step(self._trainer)
        run.lap_steps = run.samples = 0

        def exchange() -> None:
            seconds, group = read(), self._adapter.group
            mine = {section: seconds[section] / steps for section in SECTIONS}
            mine["forward"] += seconds[GATHER] / steps
            mine |= {GATHER: seconds[GATHER] / min(steps, _SAMPLED_STEPS), "samples": samples / steps}
            fetch = group.gather_later(torch.tensor([mine[key] for key in _COLUMNS], dtype=group.statistics_dtype))
            run.defer(lambda: self._publish(run, [dict(zip(_COLUMNS, row, strict=True)) for row in fetch()], steps, at))

        run.defer(exchange)

    def _publish(self, run: "_Run", ranks: list[dict[str, float]], steps: int, at: int) -> None:
        trainer, timings = self._trainer, self.timings
        means = {key: fmean(rank[key] for rank in ranks) for key in _COLUMNS}
        # The ranks of one tensor-parallel group share a batch.
        samples = means["samples"] * data_share(trainer)[1]
        timings.steps += steps
        timings.samples += (samples - timings.samples) * steps / timings.steps
        for section in SECTIONS:
            timings.seconds[section] += (means[section] - timings.seconds[section]) * steps / timings.steps
        total = sum(means[section] for section in SECTIONS)
        metrics = {f"time/{section}_ms": 1000 * means[section] for section in SECTIONS} | {"time/step_ms": 1000 * total}
        if total > 0:
            metrics["throughput/steps_per_s"] = 1 / total
            metrics |= {"throughput/samples_per_s": samples / total} if samples else {}
        log_now(trainer, metrics, at)
        for rank, delay in enumerate(delays([own | {"forward": own["forward"] - own[GATHER]} for own in ranks])):
            run.slow_laps[rank] = run.slow_laps[rank] + 1 if delay.seconds > self.slow_share * total else 0
            if run.slow_laps[rank] == self.slow_laps:
                timings.slow_ranks[rank] = delay.section
                log_now(trainer, {"time/slow_rank": float(rank)}, at)
                log.warning(
                    f"Rank {rank} has been slow for {self.slow_laps} laps. Others wait {1000 * delay.seconds:.1f} ms "
                    f"for it in a step of {1000 * total:.1f} ms, and it loses most of that in '{delay.section}'."
                )


class _Run:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self.hooks = ExitStack()
        self.steps = self.lap_steps = self.samples = 0
        self.slow_laps: Counter[int] = Counter()
        self.later: deque[tuple[int, Callable[[], None]]] = deque()

    def defer(self, action: Callable[[], None]) -> None:
        self.later.append((self.steps + self.stopwatch.lag, action))


def _table(timings: Timings) -> str:
    total = sum(timings.seconds.values())
    rows = [
        f"  {name:<10}{1000 * seconds:>10.2f} ms{seconds / (total or 1):>8.1%}"
        for name, seconds in (timings.seconds | {"step": total}).items()
    ]
    if total > 0:
        samples = f", {timings.samples / total:,.1f} samples/s" if timings.samples else ""
        rows.append(f"  {1 / total:,.2f} steps/s{samples}")
    rows += [f"  rank {rank} was slow in '{section}'" for rank, section in timings.slow_ranks.items()]
    return "\n".join([f"StepTimer: the mean of {timings.steps:,} steps", *rows])
