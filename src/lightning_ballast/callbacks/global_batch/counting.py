"""Counts the items of each micro-batch, which is the weight of its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast.callbacks.global_batch.splitting import Split
from lightning_ballast.core import Accumulation, Batch, Run, Step, Verdict
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.core.phases import ITEMS, LOSS, Weighing
from lightning_ballast.core.weights import LossWeight
from lightning_ballast.devices import read_later
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy.batches import batch_length

_MEMORY = 0.9
"""How much of the usual count a step keeps. A loss scaler needs it steady, and a curriculum moves it."""


@dataclass
class Counts:
    """What outlives a run."""

    accumulation: int | None = None
    """That of the last batch. Lightning saves its place in the epoch as a number of such batches."""
    items_per_sample: float | None = None
    empty_steps: int = 0


class CountingSamples(Weighing):
    """Weights each batch of one run by its samples, which are at most the loader's batch size."""

    def __init__(self, run: Run, split: Split, counts: Counts) -> None:
        self._host, self._group, self._split, self._counts = run.host, run.adapter.group, split, counts
        self._accumulation = run.use(Accumulation)
        self._copies = self._group.size // run.host.data_share[1]
        """The tensor-parallel ranks, which all count the same items."""

    @override
    def weigh(self, data: Any) -> LossWeight:
        group, split, accumulation = self._group, self._split, self._accumulation
        samples = None if accumulation.real_samples is None else accumulation.real_samples()
        if samples is None and split.epoch is not None:
            samples = split.epoch.real_samples(accumulation.place_in_the_pass)
        count = 0 if samples == 0 else self._count(data, samples)
        if isinstance(count, Tensor) and not count.is_cpu:
            items = count.detach().reshape(()).to(group.device, group.statistics_dtype)
            read = read_later(items)
            items = items.where(items >= 0, math.nan)  # All ranks then learn of a negative count from the sum.
        else:
            read = partial(float, number := float(count) if count >= 0 else math.nan)
            items = torch.full((), number, dtype=group.statistics_dtype, device=group.device)
        self._counts.accumulation = split.accumulation
        divisor = split.accumulation if accumulation.divides_the_loss else 1
        return LossWeight(items, read, self._usual_items(items), divisor)

    @override
    def record(self, batch: Batch) -> None:
        for step in batch.applied[:1]:
            loss, items = step.totals[LOSS], step.totals[ITEMS]
            self._host.log_step({"global_batch/loss": loss / items, "global_batch/items": items / self._copies})

    def _count(self, data: Any, samples: int | None) -> Any:
        return samples or _length_of(data, self._split.micro_batch)

    def _usual_items(self, items: Tensor) -> float:
        return self._split.micro_batch


class CountingItems(CountingSamples):
    """Weights them by a count that may be of any size. The host reads each step's, which may be zero."""

    judges = True

    def __init__(self, run: Run, split: Split, counts: Counts, weight: Callable[[Any], Any] | None) -> None:
        super().__init__(run, split, counts)
        self._weight, self._is_guarded = weight, any(feature.finds_faults for feature in run.features)
        self._empty_step: int | None = None

    @override
    def judge(self, step: Step) -> Verdict:
        if not (math.isfinite(step.numbers[ITEMS]) or self._is_guarded):
            raise ConfigurationError(
                f"In step {step.number}, `weight` has given a count that is negative or not finite. It must tell how "
                "many items the batch's loss is the mean of."
            )
        return Verdict.APPLY

    @override
    def after_update(self, step: Step) -> None:
        counts, per_sample = self._counts, step.numbers[ITEMS] / (self._copies * self._split.size)
        if not step.leads:
            return
        if per_sample == 0:
            self._empty_step, counts.empty_steps = step.number, counts.empty_steps + 1
        elif math.isfinite(per_sample) and counts.items_per_sample is not None:
            counts.items_per_sample += (1 - _MEMORY) * (per_sample - counts.items_per_sample)

    @override
    def end_batch(self, batch: Batch) -> None:
        number, self._empty_step, count = self._empty_step, None, self._counts.empty_steps
        if number is not None:
            message = f"Step {number} was skipped: none of its batches has any items, as `weight` counts them."
            report_incident(self._host, "empty_step", message, step=number, count=count, routine=count > 1)

    @override
    def _count(self, data: Any, samples: int | None) -> Any:
        if self._weight is None:
            return samples or _length_of(data, math.inf)
        count = self._weight(data)
        if isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1):
            return count
        what = f"tensor of the shape {tuple(count.shape)}" if isinstance(count, Tensor) else type(count).__name__
        raise ConfigurationError(f"`weight` must return one number for a batch, such as `mask.sum()`; got a {what}.")

    @override
    def _usual_items(self, items: Tensor) -> float:
        """It is a power of two, so that it changes no bit of a gradient that stays in its range."""
        counts, micro_batch = self._counts, self._split.micro_batch
        if counts.items_per_sample is None:  # The ranks meet for this until the run has had its first item.
            if not (mean := self._group.sum_(items.nan_to_num(0, 0)).item() / self._group.size):
                return micro_batch
            counts.items_per_sample = mean / micro_batch
        return 2.0 ** round(math.log2(counts.items_per_sample * micro_batch))


def _length_of(batch: Any, most: float) -> int:
    length = batch_length(batch)
    if length is None or length > most:
        found = "it has no tensor" if length is None else f"its first tensor has {length} rows, and not {most}"
        raise ConfigurationError(
            f"GlobalBatch cannot tell how many samples a batch has: {found}. Give it a function that counts them, "
            "as `weight`."
        )
    return length
