"""Where the time of a training step goes, and which rank holds the others up."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean, median_low
from typing import Any

import torch
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.core import Batch, Host, Phases, Run
from lightning_ballast.core.activity import SECTIONS
from lightning_ballast.hosts import LightningHooks
from lightning_ballast.patching import ModuleHook
from lightning_ballast.strategy.batches import batch_length

_GATHER = "gather"
"""The part of the forward in which the engine waits for other ranks."""
_BETWEEN = "between steps"
_TIMED_AS = {section: section for section in (*SECTIONS, _BETWEEN)} | {"epoch change": "other"}
_COLUMNS = (*SECTIONS, _GATHER, "samples")
_SAMPLED_STEPS = 5
"""Gathers are timed in this many steps of each lap, since a large model has hundreds."""
_ORDER = ("optimizer", "other", "data", "forward")
"""The sections from the end of backward, which all ranks leave together."""


class StepTimer(LightningHooks):
    """Splits each step into data wait, forward, backward, optimizer and the rest. Validation is left out.

    The data wait includes the batch's transfer to the device, the backward the reduction of the gradients, and the
    optimizer the clipping. In manual optimization, a step is one batch.

    In a `Loop`, the data wait and the samples are known only for batches that come from `loop.batches`, and
    your code inside `loop.step()` counts as forward. A call of the model between two steps counts as a validation.
    The ranks of a tensor-parallel group count their samples once, for which a `Loop` needs the last axis of a named
    mesh to be "tp" or "tensor_parallel".

    Args:
        every_n_steps: The steps in a lap. After each lap the ranks compare their times, and the means are logged.
        slow_share: A rank is slow in a lap if it holds the others up by more than this share of a step.
        slow_laps: It is named once it has been slow in this many laps in a row.
        batch_size: Counts the samples, or tokens, in a batch. By default, its graphs or its first tensor's rows.
        clock: Returns seconds. By default `time.perf_counter`, or events on CUDA.

    Attributes:
        timings: The `Timings` of the latest run, the same on all ranks.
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

    @override
    def prepare(self, run: Run) -> "_Timing | None":
        return _Timing(self, run.host) if run.host.trains else None

    @override
    def start(self, run: Run) -> Phases | None:
        if (timing := run.prepared[self]) is not None:
            self.timings = Timings()
            timing.start(run)
        return timing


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


class _Timing(Phases):
    """Times one run in laps, and compares the ranks after each."""

    def __init__(self, timer: StepTimer, host: Host) -> None:
        self._timer, self._host = timer, host
        on_cuda = timer.clock is None and host.group.device.type == "cuda"
        self._stopwatch = (_CudaStopwatch if on_cuda else _Stopwatch)(timer.clock or time.perf_counter)
        self._has_begun = False
        """Nothing before the first step is timed, since a resumed loop may read through many batches there."""
        self._steps = self._lap_steps = self._samples = 0
        self._sections: tuple[str, ...] = SECTIONS[1:]
        """Those that are reported. The data joins them once the host has announced a fetch."""
        self._slow_laps: Counter[int] = Counter()
        self._later: deque[tuple[int, Callable[[], None]]] = deque()
        host.activity.subscribers.append(self._switch)

    def start(self, run: Run) -> None:
        """Hooks the engine's units, to time the gathering of their weights.

        The hooks stay on and mostly do nothing, since adding and removing them would recompile a compiled model.
        """
        start = ModuleHook(partial(self._switch_if_sampled, "forward", _GATHER))
        end = ModuleHook(partial(self._switch_if_sampled, _GATHER, "forward"))
        for unit in run.adapter.units() if self._host.group.size > 1 else ():
            run.cleanup.callback(unit.outer.register_forward_pre_hook(start, prepend=True).remove)
            register = unit.inner.register_forward_hook if unit.waits_in_call else unit.inner.register_forward_pre_hook
            run.cleanup.callback(register(end).remove)

    @override
    def after_fetch(self, data: Any) -> None:
        count = self._timer.batch_size or batch_length
        self._samples = (self._samples if self._has_begun else 0) + (count(data) or 0)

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
            log.info(_table(self._timer.timings, self._sections))

    def _switch(self, activity: str) -> None:
        if activity == "data":
            self._sections = SECTIONS
        self._has_begun |= activity == "other"  # Each step begins with it.
        if not self._has_begun or activity == "saving":  # A save counts as whatever it interrupts.
            return
        if self._stopwatch.section == _BETWEEN and activity not in _TIMED_AS:
            self._stopwatch.drop()  # The user's code was on its way to an evaluation, or to the end.
        self._stopwatch.switch(_TIMED_AS.get(activity))

    def _switch_if_sampled(self, old: str, new: str) -> None:
        if self._stopwatch.section == old and self._lap_steps < _SAMPLED_STEPS:
            self._stopwatch.switch(new)

    def _defer(self, action: Callable[[], None]) -> None:
        self._later.append((self._steps + self._stopwatch.lag, action))

    def _end_lap(self) -> None:
        """Has the lap's times read, exchanged and published in later steps.

        Each stage waits until the device is long done with the one before. All ranks wait equally many steps.
        """
        read, steps, samples, at = self._stopwatch.cut(), self._lap_steps, self._samples, self._host.logged_step
        self._lap_steps = self._samples = 0

        def exchange() -> None:
            seconds, group = read(), self._host.group
            mine = {section: seconds[section] / steps for section in SECTIONS}
            mine["forward"] += seconds[_GATHER] / steps
            mine["other"] += seconds[_BETWEEN] / steps
            mine |= {_GATHER: seconds[_GATHER] / min(steps, _SAMPLED_STEPS), "samples": samples / steps}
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
        metrics = {f"time/{section}_ms": 1000 * means[section] for section in self._sections}
        metrics["time/step_ms"] = 1000 * total
        if total > 0:
            metrics["throughput/steps_per_s"] = 1 / total
            metrics |= {"throughput/samples_per_s": samples / total} if samples else {}
        self._host.log(metrics, at)
        for rank, delay in enumerate(_delays([own | {"forward": own["forward"] - own[_GATHER]} for own in ranks])):
            self._slow_laps[rank] = self._slow_laps[rank] + 1 if delay.seconds > timer.slow_share * total else 0
            if self._slow_laps[rank] == timer.slow_laps:
                timings.slow_ranks[rank] = delay.section
                self._host.log({"time/slow_rank": float(rank)}, at)
                log.warning(
                    f"Rank {rank} has been slow for {timer.slow_laps} laps. Others wait {1000 * delay.seconds:.1f} ms "
                    f"for it in a step of {1000 * total:.1f} ms, and it loses most of that in '{delay.section}'."
                )


class _Stopwatch:
    """Adds up the time by section. From one `switch` to the next, it belongs to one section or to none."""

    lag = 0
    """The steps that should pass before marks are read, so that reading never stalls the device."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.section: str | None = None
        self._marks: list[tuple[str | None, Any]] = []

    def switch(self, section: str | None) -> None:
        if section != self.section:
            self._marks.append((section, self._now()))
            self.section = section

    def drop(self) -> None:
        """The time since the last `switch` belongs to no section after all."""
        self._marks[-1], self.section = (None, self._marks[-1][1]), None

    def cut(self) -> Callable[[], dict[str, float]]:
        """Ends a lap. The result gives its seconds by section."""
        now = self._now()
        marks, self._marks = [*self._marks, (None, now)], [(self.section, now)]

        def read() -> dict[str, float]:
            self._wait_for(now)
            seconds: dict[str, float] = defaultdict(float)
            for (section, start), (_, end) in pairwise(marks):
                if section is not None:
                    seconds[section] += self._between(start, end)
            return seconds

        return read

    def _now(self) -> Any:
        return self._clock()

    def _between(self, start: Any, end: Any) -> float:
        return end - start

    def _wait_for(self, mark: Any) -> None:
        pass


class _CudaStopwatch(_Stopwatch):
    """A stopwatch of CUDA events.

    An event takes its time when the device gets to it, so a wait for data counts only as far as the device idles.
    """

    lag = 2

    def _now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end) / 1000

    def _wait_for(self, mark: torch.cuda.Event) -> None:
        mark.synchronize()


def _table(timings: Timings, sections: tuple[str, ...]) -> str:
    total = sum(timings.seconds.values())
    rows = [
        f"  {name:<10}{1000 * seconds:>10.2f} ms{seconds / (total or 1):>8.1%}"
        for name, seconds in ({name: timings.seconds[name] for name in sections} | {"step": total}).items()
    ]
    if total > 0:
        samples = f", {timings.samples / total:,.1f} samples/s" if timings.samples else ""
        rows.append(f"  {1 / total:,.2f} steps/s{samples}")
    rows += [f"  rank {rank} was slow in '{section}'" for rank, section in timings.slow_ranks.items()]
    return "\n".join([f"StepTimer: the mean of {timings.steps:,} steps", *rows])


@dataclass(frozen=True)
class _Delay:
    """How far one rank falls behind the typical one."""

    seconds: float
    section: str
    """Where most of it arises."""


def _delays(ranks: Sequence[Mapping[str, float]]) -> list[_Delay]:
    """How far each rank falls behind the typical one, from each rank's seconds in each section.

    All ranks take equally long for a whole step, and a fast one looks slow in the section in which it waits. But
    waiting only lets it catch up with the slow rank: that one alone is ever behind in the running sum.

    >>> fast = {"optimizer": 1, "other": 0, "data": 1, "forward": 7}
    >>> _delays([fast, fast | {"data": 5, "forward": 3}])
    [_Delay(seconds=0, section='optimizer'), _Delay(seconds=4, section='data')]
    """
    sums = [list(accumulate(rank[section] for section in _ORDER)) for rank in ranks]
    typical = [median_low(column) for column in zip(*sums, strict=True)]
    result = []
    for own in sums:
        behind = [mine - usual for mine, usual in zip(own, typical, strict=True)]
        peak = behind.index(max(behind))
        growth = [after - before for before, after in zip([0, *behind], behind[: peak + 1], strict=False)]
        result.append(_Delay(behind[peak], _ORDER[growth.index(max(growth))]))
    return result
