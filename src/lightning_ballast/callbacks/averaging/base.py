"""What `EMA`, `PostHocEMA` and `EMATeacher` share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_ballast import log, names
from lightning_ballast.callbacks.averaging.tracker import Track, Tracker
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.tensors import shapes_and_dtypes
from lightning_ballast.core import Batch, Phases, Rewindable, Run, Step
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules.buffers import is_statistic
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter, Group, Layout, Shard
from lightning_ballast.strategy.blanks import is_plain

SaveAverage = Callable[[AverageState, str], dict[str, Any]]
"""Gives the stored form of an average, from its state and its place in a folder of shards."""


class AveragingCallback(SavedCallback):
    _tracks: list[Track]

    @property
    def local_bytes(self) -> int:
        """The memory that the averages take on this rank."""
        return sum(track.state.average.local_bytes for track in self._tracks if track.state.average)

    @override
    def state_dict(self) -> dict[str, Any]:
        """Call it on all ranks. The result depends neither on the engine nor on the number of ranks."""
        for tracker in self._trackers():
            tracker.note_names()
        return super().state_dict()

    @override
    def _save(self) -> dict[str, Any]:
        return self._save_with(AverageState.save)

    @override
    def _save_alone(self) -> dict[str, Any]:
        return self._save_with(_save_own_share)

    def _save_with(self, save: SaveAverage) -> dict[str, Any]:
        return save(self._tracks[0].state, self.state_key)

    @override
    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        for track in self._tracks:
            _take_own_share(track.state)

    def _forget_edited(self, run: Run) -> set[str]:
        """An average of the old values would hide what the user has changed in the checkpoint. Returns the names."""
        tracks = self._tracks if self in run.loaded else []
        if dropped := {name for track in tracks for name in track.state.forget(run.edited)}:
            log.info(
                f"`on_load_checkpoint` has changed {names.listed(sorted(dropped))}, so {type(self).__name__} averages "
                "from the new values on."
            )
        return dropped

    def _trackers(self) -> list[Tracker]:
        phases = self._run and self._run.phases.get(self)
        return phases.trackers if isinstance(phases, Averaging) else []

    def _load_averages(self, saved: list[Mapping[str, Any]]) -> None:
        """An average in the checkpoint's folder is read now, while that is sure to exist. A refusal changes nothing."""
        run = self._run
        states = [AverageState.load(state, self.state_key) for state in saved]
        running = run.adapter if run is not None and run.started else None
        for state in states:
            if run is not None and run.loading_from is not None and state.is_in_files:
                state.bind(running or run.host.make_adapter(), self.state_key, run.loading_from)
            elif state.begun and (running or state.is_in_files):
                state.bind(running, self.state_key)
        for track, state in zip(self._tracks, states, strict=True):
            track.state = state
        for tracker in self._trackers():
            tracker.take_up_state()


class Averaging(Phases, Rewindable):
    def __init__(self, callback: AveragingCallback, run: Run, candidates: dict[str, Shard]) -> None:
        self.trackers = [Tracker(track, run, candidates, callback.state_key) for track in callback._tracks]

    @override
    def before_forward(self, batch: Batch) -> None:
        for tracker in self.trackers:
            tracker.before_forward()

    @override
    def before_update(self, step: Step) -> None:
        for tracker in self.trackers:
            tracker.before_update(step)

    @override
    def mark(self) -> Any:
        return [tracker.mark() for tracker in self.trackers]

    @override
    def rewind(self, mark: Any) -> None:
        for tracker, own in zip(self.trackers, mark, strict=True):
            tracker.rewind(*own)

    @override
    def large_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for index, tracker in enumerate(self.trackers):
            parts = {} if tracker.track.state.average is None else tracker.track.state.average.parts
            prefix = f"{index}/" if index else ""
            tensors |= {prefix + name: part.values for name, part in parts.items()}
        return tensors


def select(
    adapter: Adapter, include: Collection[str], exclude: Collection[str], *, with_buffers: bool
) -> dict[str, Shard]:
    """Returns the tensors that are averaged, once they train."""
    name_map = adapter.name_map
    excluded = name_map.select(exclude, argument="exclude")
    if include:
        excluded |= adapter.tensors.keys() - name_map.select(include, argument="include")
    if excluded.issuperset(adapter.weights):
        choice = f"`include={list(include)}` with " * bool(include) + f"`exclude={list(exclude)}`"
        raise ConfigurationError(
            f"EMA has nothing to average: {choice} leaves none of the model's {len(adapter.weights)} parameters. "
            f"{'Include more' if include else 'Exclude less'}, or remove the callback."
        )
    return {
        name: shard
        for name, shard in adapter.tensors.items()
        if name not in excluded and (shard.parameter is not None or (with_buffers and _has_an_average(shard)))
    }


def _save_own_share(state: AverageState, folder: str) -> dict[str, Any]:
    """As `AverageState.save`, with no other rank. An average that is spread over the ranks says which share it has."""
    if state.average is None:
        return state.save(folder)
    average = state.average.without_misfits()
    stored = shapes_and_dtypes(average) | {"tensors": {name: part.values.cpu() for name, part in average.parts.items()}}
    if not average.replicated:
        group, layouts = average.group, {name: asdict(part.layout) for name, part in average.parts.items()}
        ranks = {"rank": group.rank, "size": group.size, "device": group.device}
        stored["share"] = {**ranks, "layouts": layouts, "interrupted": state.interrupted}
    return replace(state, average=None, stored=stored).save(folder)


def _take_own_share(state: AverageState) -> None:
    if state.stored is not None and (share := state.stored.get("share")):
        values = state.stored["tensors"]
        parts = {name: Part(Layout(**layout), values[name]) for name, layout in share["layouts"].items()}
        state.average = Average(Group(share["rank"], share["size"], share["device"]), parts)
        state.stored, state.interrupted = None, share["interrupted"]


def _has_an_average(buffer: Shard) -> bool:
    """Values of 8 bits are quantized, and an expanded tensor is a constant."""
    values = buffer.read()
    return values.is_floating_point() and values.itemsize > 1 and is_plain(values) and is_statistic(buffer.name)
