"""Ballast's state in a checkpoint, without a Trainer."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_ballast import arguments, log, names
from lightning_ballast.checkpoint import stored_averages
from lightning_ballast.checkpoint.foreign import ForeignAverage
from lightning_ballast.checkpoint.readers import SavedCheckpoint, read_checkpoint
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import check_version
from lightning_ballast.checkpoint.stored_averages import SavedAverage
from lightning_ballast.errors import CheckpointError, ConfigurationError, NotResumableError, UnfinishedCheckpointError
from lightning_ballast.rules.buffers import singular_vectors, spectral_norms
from lightning_ballast.transforms import BatchScaler

PREFIX = "ballast."
PathLike = str | os.PathLike[str]


def load_averaged(
    path: PathLike, *, name: str | None = None, sigma_rel: float | None = None, snapshots: PathLike | None = None
) -> dict[str, Any]:
    """The whole `state_dict` of the unwrapped model, with the average in it, for a strict `load_state_dict`.

    It reads one file, or a folder of FSDP, DeepSpeed or `Loop`, in one plain process, and runs no pickled code. What
    is not averaged has its live value.

    Args:
        path: The checkpoint.
        name: That of one `EMA` among several. By default, the one that evaluates.
        sigma_rel: Rebuild the average of this width from a `PostHocEMA`.
        snapshots: That callback's folder, if it has moved.

    Returns:
        A value for each key of the model's `state_dict`.

    Raises:
        CheckpointError: The checkpoint is damaged, or holds no such average.
        ConfigurationError: The arguments ask for both an `EMA` and a `PostHocEMA`.
    """
    entries = averaged_entries(open_checkpoint(path), name, sigma_rel, snapshots)
    return {names.clean(key): value.clone() if isinstance(value, Tensor) else value for key, value in entries}


def load_normalizer(path: PathLike) -> BatchScaler:
    """The transform of the checkpoint's `InputNormalizer`.

    Returns:
        A plain module, with an `inverse`.

    Raises:
        CheckpointError: The checkpoint is damaged, or was saved without that callback.
    """
    return BatchScaler.from_state(state_of(open_checkpoint(path), "InputNormalizer"), f"{PREFIX}InputNormalizer")


def latest_checkpoint(folder: PathLike) -> Path | None:
    """Finds the checkpoint to resume from. It passes over one that is cut short, with a warning.

    Returns:
        The whole `*.ckpt` in or below `folder` with the highest step, or None.

    Raises:
        CheckpointError: One cannot be read for another reason. It may be the newest, so the job must not go on
            without it.
        ConfigurationError: `folder` is no path on this machine.
    """
    whole, faults = [], []
    for path in sorted(arguments.local_path("folder", folder).rglob("*.ckpt")):
        try:
            stored = read_checkpoint(path)
            check_whole(stored)
        except (UnfinishedCheckpointError, NotResumableError) as error:
            faults.append(str(error))
            continue
        except CheckpointError as error:
            raise CheckpointError(f"{error} To resume without it, move it out of {folder}.") from error
        # Any other holds weights only, or is an export.
        if stored.kind == "Loop" or {"callbacks", "loops"} <= stored.contents.keys():
            whole.append((stored.contents["global_step"], path.stat().st_mtime, path))
    for fault in faults:
        log.warning(f"Passing over a checkpoint. {fault}")
    return max(whole)[2] if whole else None


def open_checkpoint(path: PathLike) -> SavedCheckpoint:
    return read_checkpoint(arguments.local_path("path", path))


def check_whole(stored: SavedCheckpoint) -> None:
    def check(state: Any) -> None:
        if isinstance(state, Mapping) and "shapes" in state and "files" in state:
            ShardFiles(stored.path, state).check()
        elif isinstance(state, Mapping):
            for item in state.values():
                check(item)

    stored.check_files()
    check({key: state for key, state in stored.contents.get("callbacks", {}).items() if str(key).startswith(PREFIX)})


def ballast_states(stored: SavedCheckpoint) -> dict[str, Mapping[str, Any]]:
    """By the callback's name."""
    if not isinstance(callbacks := stored.contents.get("callbacks"), Mapping):
        raise CheckpointError(
            f"{stored.path} holds weights only, and no callback's state. Save with `save_weights_only=False`."
        )
    states = {key: state for key, state in callbacks.items() if isinstance(key, str) and key.startswith(PREFIX)}
    for key, state in states.items():
        check_version(state, key)
    return {key.removeprefix(PREFIX): state for key, state in states.items()}


def state_of(stored: SavedCheckpoint, callback: str) -> Mapping[str, Any]:
    if (state := (states := ballast_states(stored)).get(callback)) is None:
        raise CheckpointError(
            f"{stored.path} has no state of `lb.{callback}`, but of {names.listed(states, 12) or 'none of ours'}. "
            "Use one that was saved with that callback."
        )
    return state


def averaged_entries(
    stored: SavedCheckpoint, name: str | None, sigma_rel: float | None, snapshots: PathLike | None
) -> Iterator[tuple[str, Any]]:
    """One at a time, under the checkpoint's own keys. Tensors may be mapped from its files."""
    if (sigma_rel is None and snapshots is not None) or (sigma_rel is not None and name is not None):
        raise ConfigurationError("`name` picks an EMA, and `sigma_rel` and `snapshots` a PostHocEMA. Give one kind.")
    if sigma_rel is None:
        average = _average_of(stored, name)
    else:
        folder = None if snapshots is None else arguments.local_path("snapshots", snapshots)
        average = stored_averages.rebuilt(state_of(stored, "PostHocEMA"), stored.path, sigma_rel, folder)
    keys = {names.clean(key): key for key in stored.keys}
    if average.readers and keys.keys().isdisjoint(average.readers):
        raise CheckpointError(
            f"{stored.path} has an average of {names.listed(average.readers)}, which its `state_dict` lacks. "
            "Resume from it with a Trainer, and use `EMA.copy_to`."
        )
    readers = dict(average.readers)
    for norm in spectral_norms(average.readers, keys):
        live = (stored.read(keys[name]) for name in (norm.left, norm.right))
        left, right = singular_vectors(readers[norm.weight](), *live)
        readers |= {norm.left: left.detach, norm.right: right.detach}
    for name, key in keys.items():
        read = readers.get(average.aliases.get(name, name))
        yield key, read() if read else stored.read(key)
    # A checkpoint that keeps only the trainable parameters has dropped statistics that were validated.
    yield from ((name, read()) for name, read in readers.items() if name not in keys)


def _average_of(stored: SavedCheckpoint, name: str | None) -> SavedAverage:
    ours = {key: state for key, state in ballast_states(stored).items() if key.partition(".")[0] == "EMA"}
    if not ours and name is None and (foreign := ForeignAverage.find(stored.contents)):
        if not foreign.ready:
            raise stored_averages.no_update(stored.path)
        values = foreign.average or {}
        return SavedAverage({names.clean(key): partial(values.get, key) for key in values}, {})
    if not ours and "PostHocEMA" in ballast_states(stored):
        raise CheckpointError(f"{stored.path} has a PostHocEMA and no EMA. Give a width as `sigma_rel` (--sigma-rel).")
    usual = [key for key, state in ours.items() if state.get("evaluates", True) or len(ours) == 1]
    if ours and not usual and not name:
        choices = names.listed(key.partition(".")[2] for key in ours)
        raise CheckpointError(f"None of the averages in {stored.path} evaluates. Pick one with `name`: {choices}.")
    key = f"EMA.{name}" if name else next(iter(usual), "EMA")
    return stored_averages.tracked(state_of(stored, key), stored.path, PREFIX + key)
