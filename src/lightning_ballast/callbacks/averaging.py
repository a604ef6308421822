"""What `EMA`, `PostHocEMA` and `EMATeacher` share: averages that follow a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.callbacks.base import StatefulCallback
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules import DecayRule
from lightning_ballast.shardwise.average import Average, Storage
from lightning_ballast.step import Step
from lightning_ballast.strategy import Adapter, Shard, adapter_for


@dataclass(eq=False)
class Tracker:
    """One average."""

    rule: DecayRule
    storage: Storage
    every_n_steps: int = 1
    start_step: int = 0
    state: AverageState = field(default_factory=AverageState)
    candidates: dict[str, Shard] = field(default_factory=dict)
    """During a run: the tensors that are averaged, once they train."""
    waiting: list[Shard] = field(default_factory=list)

    def start_run(self, adapter: Adapter, candidates: dict[str, Shard], owner: str, *, fitting: bool) -> None:
        self.candidates, self.state.interrupted = candidates, False
        self.state.aliases = {alias: name for name, shard in candidates.items() for alias in shard.aliases}
        if self.state.begun:
            self.state.check_reachable(adapter)
            average = self.state.bind(adapter, owner)
            if fitting:
                self._follow(average, adapter)

    def start_batch(self, adapter: Adapter) -> None:
        if self.state.average is None and self.state.applied_steps >= self.start_step:
            self.state.average = Average(adapter.group)
            self._follow(self.state.average, adapter)

    def before_update(self, step: Step) -> None:
        if (average := self.state.average) is None:
            return
        average.fence()
        # A weight is its own average until it first trains, so it needs no memory until then.
        held = step.names
        if self.waiting:
            self.begin([shard for shard in self.waiting if shard.trainable and shard.name in held])

    def begin(self, shards: list[Shard]) -> None:
        """For some of those that are `waiting`."""
        if shards and (average := self.state.average) is not None:
            average.add(shards, self.storage)
            self.waiting = [shard for shard in self.waiting if shard.name not in average.parts]

    def end_batch(self, applied: list[Step]) -> bool:
        """Whether the average has moved."""
        if all(step.names.isdisjoint(self.candidates) for step in applied):
            return False
        state = self.state
        state.applied_steps += 1
        if state.average is None:
            return False
        state.averaged_steps += 1
        if state.averaged_steps % self.every_n_steps:
            return False
        state.average.update(self.rule.over(self.every_n_steps, state.averaged_steps))
        state.num_updates += 1
        return True

    def fence(self) -> None:
        if self.state.average is not None:
            self.state.average.fence()

    def mark(self) -> tuple[AverageState, frozenset[str] | None]:
        average = self.state.average
        return replace(self.state, average=None), None if average is None else frozenset(average.parts)

    def rewind(self, counters: AverageState, averaged: frozenset[str] | None) -> None:
        self.state = replace(counters, average=None if averaged is None else self.state.average)
        if averaged is not None and self.state.average is not None:
            self.state.average.keep_only([shard for shard in self.candidates.values() if shard.name in averaged])
            self.waiting = [shard for shard in self.candidates.values() if shard.name not in averaged]

    def end_run(self, *, failed: bool) -> None:
        shards, self.candidates, self.waiting = self.candidates, {}, []
        if (average := self.state.average) is not None:
            average.release()
            self.state.interrupted = failed
            # Like the model, which Lightning has just moved there: rank 0 can then export it without the others.
            if not failed and shards and all(shard.layout.replicated for shard in shards.values()):
                average.replicate_on_host()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "candidates": {}, "waiting": []}

    def _follow(self, average: Average, adapter: Adapter) -> None:
        """Makes the average ready for updates."""
        shards = self.candidates.values()
        if self.fence not in adapter.fences:
            adapter.fences.append(self.fence)
        average.follow([shard for shard in shards if shard.name in average.parts], self.storage, adapter.group)
        # Buffers start now, before a forward writes to them.
        average.add([s for s in shards if s.parameter is None and s.name not in average.parts], self.storage)
        self.waiting = [shard for shard in shards if shard.name not in average.parts]


class AveragingCallback(StatefulCallback):
    _trackers: list[Tracker]
    _loading: Trainer | None = None

    @property
    def local_bytes(self) -> int:
        """The memory that the averages take on this rank."""
        return sum(tracker.state.average.local_bytes for tracker in self._trackers if tracker.state.average)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._loading = trainer if self.state_key in checkpoint["callbacks"] else None

    @override
    def start_batch(self) -> None:
        for tracker in self._trackers:
            tracker.start_batch(self._adapter)

    @override
    def before_update(self, step: Step) -> None:
        for tracker in self._trackers:
            tracker.before_update(step)

    @override
    def mark(self) -> Any:
        return [tracker.mark() for tracker in self._trackers]

    @override
    def rewind(self, mark: Any) -> None:
        for tracker, own in zip(self._trackers, mark, strict=True):
            tracker.rewind(*own)

    @override
    def rewound_tensors(self) -> dict[str, Tensor]:
        averages = ((index, tracker.state.average) for index, tracker in enumerate(self._trackers))
        return {
            f"{i}/{name}": part.values for i, average in averages if average for name, part in average.parts.items()
        }

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._loading = None
        for tracker in self._trackers:
            tracker.end_run(failed=failed)

    def _parse(self, saved: list[Mapping[str, Any]]) -> list[AverageState]:
        """Changes nothing. An average in the checkpoint's folder is read now, while that is sure to exist."""
        trainer, self._loading = self._loading, None
        states = [AverageState.load(state, self.state_key) for state in saved]
        running = self._coordinator.adapter if self._coordinator else None
        for state in states:
            if trainer is not None and state.is_in_files:
                state.bind(running or adapter_for(trainer), self.state_key, Path(str(trainer.ckpt_path)))
            elif state.begun and (running or state.is_in_files):
                state.bind(running, self.state_key)
        return states

    def _take_over(self, states: list[AverageState]) -> None:
        coordinator = self._coordinator
        for tracker, state in zip(self._trackers, states, strict=True):
            tracker.state = state
            if coordinator is not None and coordinator.adapter is not None:
                tracker.start_run(coordinator.adapter, tracker.candidates, self.state_key, fitting=coordinator.fitting)


def select(adapter: Adapter, exclude: Collection[str], *, with_buffers: bool) -> dict[str, Shard]:
    """The tensors that are averaged, once they train."""
    excluded = names.resolve(exclude, adapter.aliases, argument="exclude")
    if excluded.issuperset(adapter.weights):
        raise ConfigurationError(
            f"EMA has nothing to average: `exclude={list(exclude)}` leaves none of the model's "
            f"{len(adapter.weights)} parameters. Exclude less, or remove the callback."
        )
    return {
        name: shard
        for name, shard in adapter.tensors.items()
        if name not in excluded and (shard.parameter is not None or (with_buffers and shard.read().is_floating_point()))
    }
