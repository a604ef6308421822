"""Where the time of a training step goes, and which rank holds the others up."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.timing.gathers import GATHER, timing_gathers
from lightning_ballast.callbacks.timing.stopwatch import CudaStopwatch, Stopwatch
from lightning_ballast.core import Batch, Batches, Phases, Run
from lightning_ballast.loops.lightning import LightningHooks, TrainerHost
from lightning_ballast.loops.lightning.training_data import batch_length
from lightning_ballast.rules.stragglers import delays

SECTIONS = ("data", "forward", "backward", "optimizer", "other")
_COLUMNS = (*SECTIONS, GATHER, "samples")
_SAMPLED_STEPS = 5
"""Gathers are timed in this many steps of each lap, since a large model has hundreds."""


@dataclass
class Timings:
    """Means over the ranks and the steps so far. A step includes all its micro-batches."""

    steps: int = 0
    """How many steps were timed."""
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SECTIONS, 0.0))
    """For one step, by section."""
    samples: float = 0.0
    """In one step, on all ranks together."""
    slow_ranks: dict[int, str] = field(default_factory=dict)
    """The ranks that were named as slow, each with the section in which it lost its time."""


class StepTimer(LightningHooks):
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

    needs = (Batches,)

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

    @override
    def start(self, run: Run) -> Phases | None:
        if not (run.host.trains and isinstance(run.host, TrainerHost)):
            return None
        self.timings = Timings()
        return _Timing(self, run, run.host)


class _Timing(Phases):
    def __init__(self, timer: StepTimer, run: Run, host: TrainerHost) -> None:
        self._timer, self._host = timer, host
        on_cuda = timer.clock is None and host.group.device.type == "cuda"
        self._stopwatch = (CudaStopwatch if on_cuda else Stopwatch)(timer.clock or time.perf_counter)
        self._steps = self._lap_steps = self._samples = 0
        self._slow_laps: Counter[int] = Counter()
        self._later: deque[tuple[int, Callable[[], None]]] = deque()
        run.cleanup.enter_context(host.sections.driving(self._stopwatch))
        if host.group.size > 1:
            gathers = timing_gathers(run.adapter.units(), self._stopwatch, lambda: self._lap_steps < _SAMPLED_STEPS)
            run.cleanup.enter_context(gathers)

    @override
    def before_forward(self, batch: Batch) -> None:
        count = self._timer.batch_size or batch_length
        self._samples += count(batch.data) or 0

    @override
    def end_batch(self, batch: Batch) -> None:
        if batch.accumulates and not self._host.steps_by_hand:
            return
        self._steps += 1
        self._lap_steps += 1
        if self._lap_steps == self._timer.every_n_steps:
            self._end_lap()
        while self._later and self._later[0][0] <= self._steps:
            self._later.popleft()[1]()

    @override
    def end_training(self) -> None:
        if self._lap_steps:
            self._end_lap()
        while self._later:
            self._later.popleft()[1]()
        if self._timer.timings.steps:
            log.info(_table(self._timer.timings))

    def _defer(self, action: Callable[[], None]) -> None:
        self._later.append((self._steps + self._stopwatch.lag, action))

    def _end_lap(self) -> None:
        """Each stage waits until the device is long done with the one before. All ranks wait equally many steps."""
        read, steps, samples, at = self._stopwatch.cut(), self._lap_steps, self._samples, self._host.logged_step
        self._lap_steps = self._samples = 0

        def exchange() -> None:
            seconds, group = read(), self._host.group
            mine = {section: seconds[section] / steps for section in SECTIONS}
            mine["forward"] += seconds[GATHER] / steps
            mine |= {GATHER: seconds[GATHER] / min(steps, _SAMPLED_STEPS), "samples": samples / steps}
            fetch = group.gather_later(torch.tensor([mine[key] for key in _COLUMNS], dtype=group.statistics_dtype))
            self._defer(lambda: self._publish([dict(zip(_COLUMNS, row, strict=True)) for row in fetch()], steps, at))

        self._defer(exchange)

    def _publish(self, ranks: list[dict[str, float]], steps: int, at: int) -> None:
        timer, timings = self._timer, self._timer.timings
        means = {key: fmean(rank[key] for rank in ranks) for key in _COLUMNS}
        # The ranks of one tensor-parallel group share a batch.
        samples = means["samples"] * self._host.data_share[1]
        timings.steps += steps
        timings.samples += (samples - timings.samples) * steps / timings.steps
        for section in SECTIONS:
            timings.seconds[section] += (means[section] - timings.seconds[section]) * steps / timings.steps
        total = sum(means[section] for section in SECTIONS)
        metrics = {f"time/{section}_ms": 1000 * means[section] for section in SECTIONS} | {"time/step_ms": 1000 * total}
        if total > 0:
            metrics["throughput/steps_per_s"] = 1 / total
            metrics |= {"throughput/samples_per_s": samples / total} if samples else {}
        self._host.log(metrics, at)
        for rank, delay in enumerate(delays([own | {"forward": own["forward"] - own[GATHER]} for own in ranks])):
            self._slow_laps[rank] = self._slow_laps[rank] + 1 if delay.seconds > timer.slow_share * total else 0
            if self._slow_laps[rank] == timer.slow_laps:
                timings.slow_ranks[rank] = delay.section
                self._host.log({"time/slow_rank": float(rank)}, at)
                log.warning(
                    f"Rank {rank} has been slow for {timer.slow_laps} laps. Others wait {1000 * delay.seconds:.1f} ms "
                    f"for it in a step of {1000 * total:.1f} ms, and it loses most of that in '{delay.section}'."
                )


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
