"""Finds each parameter, and its optimizer state, in the flat partitions that ZeRO's ranks have saved."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.checkpoint.readers.record import SavedOptimizer
from lightning_ballast.strategy.loading import Unread

_Shapes = list[dict[str, torch.Size]]
"""For each flat tensor, in its order. ZeRO-3 may split a parameter group into several."""


@dataclass(frozen=True)
class _Place:
    shape: torch.Size
    flat: int
    """Which of each rank's flat tensors holds it."""
    ranges: list[tuple[int, slice]]
    """Its pieces in order, each with its rank. The last may end in padding."""


@dataclass(frozen=True)
class Partitions:
    shapes: _Shapes
    places: dict[str, _Place]
    masters: list[list[Tensor]]
    """By rank, and then by flat tensor."""
    optimizers: list[dict[str, Any]]
    """Each rank's `state_dict` of the inner optimizer."""

    def master(self, name: str) -> Tensor:
        place = self.places[name]
        return _joined(place, [flats[place.flat] for flats in self.masters])

    def optimizer(self) -> SavedOptimizer:
        named = [
            {**group, "params": [name for flat in group["params"] for name in self.shapes[flat]]}
            for group in self.optimizers[0]["param_groups"]
            if group["params"]
        ]
        states = {name: state for name in self.places if (state := self._state(name))}
        masters = {name: partial(self.master, name) for name in self.places}
        return SavedOptimizer(named, states, dict(masters), shares_step_counts=True)

    def _state(self, name: str) -> dict[str, Any]:
        place = self.places[name]
        states = [optimizer["state"].get(place.flat, {}) for optimizer in self.optimizers]
        # A rank makes a field only once something in its own partition has stepped.
        own: dict[str, Any] = max((states[rank] for rank, _ in place.ranges), key=len, default={})
        size, found = self.masters[0][place.flat].numel(), {}
        for field, value in own.items():
            if not isinstance(value, Tensor):
                found[field] = value
            elif value.ndim == 1 and len(value) >= size:
                flats = [state.get(field, value) for state in states]
                found[field] = Unread(tuple(place.shape), partial(_joined, place, flats))
            elif value.numel() == 1:
                found[field] = Unread(tuple(value.shape), value.detach)
            else:
                raise ValueError(f"the optimizer's {field!r} is not shaped like its partition, so it has no owner")
        return found


def stages_1_and_2(shapes: _Shapes, ranks: list[dict[str, Any]]) -> Partitions:
    """A group's parameters lie end to end, and that is cut into one equal range for each rank."""
    masters, places = [rank["single_partition_of_fp32_groups"] for rank in ranks], {}
    for flat, group in enumerate(shapes):
        size = masters[0][flat].numel() + ranks[0]["group_paddings"][flat]
        gaps = (ranks[0].get("param_alignment_paddings") or [[0] * len(each) for each in shapes])[flat]
        start = 0
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            stop = start + math.prod(shape)
            holders = range(start // size, -(-stop // size))
            ranges = [(rank, slice(max(start - rank * size, 0), min(stop - rank * size, size))) for rank in holders]
            places[name], start = _Place(shape, flat, ranges), stop + gap
    return Partitions(shapes, places, masters, [rank["base_optimizer_state"] for rank in ranks])


def stage_3(shapes: _Shapes, ranks: list[dict[str, Any]]) -> Partitions:
    """Each parameter is cut into equal, padded ranges. A rank's ranges lie end to end, in one or more flat tensors."""
    masters, places = [rank["fp32_flat_groups"] for rank in ranks], {}
    flat = start = 0
    for name, shape in (item for group in shapes for item in group.items()):
        share = -(-math.prod(shape) // len(ranks))
        while start + share > masters[0][flat].numel():
            flat, start = flat + 1, 0
        places[name] = _Place(shape, flat, [(rank, slice(start, start + share)) for rank in range(len(ranks))])
        start += share
    return Partitions(shapes, places, masters, [rank["optimizer_state_dict"] for rank in ranks])


def _joined(place: _Place, flats: list[Tensor]) -> Tensor:
    pieces = [flats[rank].detach()[window] for rank, window in place.ranges]
    return torch.cat(pieces or [flats[0].new_empty(0)])[: math.prod(place.shape)].view(place.shape)
