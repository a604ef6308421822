"""Steps some parts of a flat partition and not the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from torch import Tensor
from torch.optim import SGD, Adam, Adamax, AdamW, Optimizer, RAdam


@dataclass(frozen=True)
class Piece:
    window: slice
    frozen: bool
    missed_steps: int
    """How far its own step count lags behind the partition's."""
    unstepped: bool


def partial_step(
    optimizer: Optimizer, group: dict[str, Any], flat: Tensor, pieces: list[Piece]
) -> AbstractContextManager[None]:
    """Enter just before `optimizer.step()`, and leave just after."""
    if isinstance(optimizer, SGD | Adam | AdamW | Adamax | RAdam | FusedAdam | DeepSpeedCPUAdam):
        return _as_separate_tensors(optimizer, group, flat, _merged(pieces))
    return _putting_back(optimizer, flat, [piece.window for piece in _merged(pieces) if piece.frozen])


@contextmanager
def _as_separate_tensors(
    optimizer: Optimizer, group: dict[str, Any], flat: Tensor, pieces: list[Piece]
) -> Iterator[None]:
    """The optimizer sees views of the pieces that train, each with its own step count, and no more."""
    assert flat.grad is not None
    shared, views = optimizer.state[flat], {}
    for piece in (piece for piece in pieces if not piece.frozen):
        view = flat.data[piece.window]
        view.grad = flat.grad[piece.window]
        views[view] = piece = replace(piece, unstepped=piece.unstepped or not shared)
        if not piece.unstepped:
            optimizer.state[view] = {
                key: value - piece.missed_steps if key == "step" else value[piece.window]
                for key, value in shared.items()
            }
    # FusedAdam uses one step count for a whole group, so the views get a group for each count.
    by_count: dict[int | None, list[Tensor]] = {}
    for view, piece in views.items():
        by_count.setdefault(None if piece.unstepped else piece.missed_steps, []).append(view)
    members, groups = group["params"], list(optimizer.param_groups)
    group["params"] = [tensor for tensor in members if tensor is not flat]
    optimizer.param_groups.extend({**group, "params": alike} for alike in by_count.values())
    try:
        yield
    finally:
        group["params"] = members
        optimizer.param_groups[:] = groups
        if "step" in shared:
            shared["step"] += 1
        for view, piece in reversed(views.items()):  # FusedAdam counts the step on a group's last tensor alone.
            for key, value in optimizer.state.pop(view, {}).items():
                if key == "step":
                    shared.setdefault("step", value + piece.missed_steps)
                elif piece.unstepped and value is not None:  # the optimizer has just made it
                    if key not in shared:
                        shared[key] = torch.zeros_like(flat.data, dtype=value.dtype)
                    shared[key][piece.window] = value


@contextmanager
def _putting_back(optimizer: Optimizer, flat: Tensor, windows: list[slice]) -> Iterator[None]:
    """For any other optimizer that works element by element. It copies the frozen state, and its step count runs on."""

    def elementwise() -> dict[str | None, Tensor]:
        state = optimizer.state.get(flat, {})
        return {None: flat.data} | {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape == flat.shape}

    kept = {key: [tensor[window].clone() for window in windows] for key, tensor in elementwise().items()}
    try:
        yield
    finally:
        for key, tensor in elementwise().items():
            for index, window in enumerate(windows):
                if key in kept:
                    tensor[window] = kept[key][index]
                elif key != "step_size":  # Rprop's, the one state of torch's that does not start at zero
                    tensor[window] = 0


def _merged(pieces: list[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for piece in pieces:
        if merged and replace(piece, window=merged[-1].window) == merged[-1]:
            piece = replace(piece, window=slice(merged.pop().window.start, piece.window.stop))
        merged.append(piece)
    return merged
