"""Ballast's state in a checkpoint, without a Trainer."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_ballast import arguments, names
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.foreign import ForeignAverage
from lightning_ballast.checkpoint.state import check_version
from lightning_ballast.errors import CheckpointError
from lightning_ballast.strategy.stored import Stored, read_checkpoint
from lightning_ballast.transforms import BatchScaler

PREFIX = "ballast."


def load_averaged(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The whole `state_dict` of the unwrapped model, with the average in it, for a strict `load_state_dict`.

    It reads one file, an FSDP folder or a DeepSpeed folder in one plain process, and runs no pickled code. What is
    not averaged has its live value.
    """
    entries = averaged_entries(open_checkpoint(path))
    return {names.clean(key): value.clone() if isinstance(value, Tensor) else value for key, value in entries}


def load_normalizer(path: str | os.PathLike[str]) -> BatchScaler:
    """The transform of the checkpoint's `InputNormalizer`."""
    stored = open_checkpoint(path)
    return BatchScaler.from_state(state_of(stored, "InputNormalizer"), f"{PREFIX}InputNormalizer")


def open_checkpoint(path: str | os.PathLike[str]) -> Stored:
    return read_checkpoint(arguments.local_path("path", path))


def ballast_states(stored: Stored) -> dict[str, Mapping[str, Any]]:
    """By the callback's name."""
    if not isinstance(callbacks := stored.contents.get("callbacks"), Mapping):
        raise CheckpointError(
            f"{stored.path} holds weights only, and no callback's state. Save with `save_weights_only=False`."
        )
    states = {key: state for key, state in callbacks.items() if isinstance(key, str) and key.startswith(PREFIX)}
    for key, state in states.items():
        check_version(state, key)
    return {key.removeprefix(PREFIX): state for key, state in states.items()}


def state_of(stored: Stored, callback: str) -> Mapping[str, Any]:
    if (state := ballast_states(stored).get(callback)) is None:
        raise CheckpointError(
            f"{stored.path} has no state of `lb.{callback}`. Use one that was saved with that callback."
        )
    return state


def averaged_entries(stored: Stored) -> Iterator[tuple[str, Any]]:
    """Under the checkpoint's own keys. Tensors may be mapped from its files."""
    average, aliases = _average_of(stored)
    known = {names.clean(key) for key in stored.keys}
    if missing := [name for name in average if name not in known]:
        raise CheckpointError(
            f"{stored.path} has an average of {names.listed(missing)}, which its `state_dict` lacks. "
            "Resume from it with a Trainer, and use `EMA.copy_to`."
        )
    for key in stored.keys:
        name = aliases.get(names.clean(key), names.clean(key))
        yield key, average[name] if name in average else stored.read(key)


def _average_of(stored: Stored) -> tuple[Mapping[str, Any], Mapping[str, str]]:
    if "EMA" not in ballast_states(stored) and (foreign := ForeignAverage.find(stored.contents)):
        if not foreign.ready:
            raise _no_update(stored.path)
        return {names.clean(key): value for key, value in (foreign.average or {}).items()}, {}
    state = AverageState.load(state_of(stored, "EMA"), f"{PREFIX}EMA")
    if not state.num_updates or state.stored is None:
        raise _no_update(stored.path)
    values = state.stored["tensors"]
    if bad := [
        name
        for name, shape in state.stored["shapes"].items()
        if list(getattr(values.get(name), "shape", [-1])) != shape
    ]:
        raise CheckpointError(
            f"The average of {names.listed(bad)} in {stored.path} is damaged. Use another checkpoint."
        )
    return values, state.aliases


def _no_update(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was saved before the first update of the average. Use a later checkpoint.")
