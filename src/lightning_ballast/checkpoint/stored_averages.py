"""The averages in a checkpoint on disk, as they were tracked or rebuilt for another width, one tensor at a time."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_ballast import log, names
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.readers import SavedCheckpoint
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.errors import CheckpointError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, locate
from lightning_ballast.names import NameMap
from lightning_ballast.redaction import is_redacted, with_secrets_of
from lightning_ballast.rules import PowerDecay
from lightning_ballast.rules.decay import Profile, exponent, misfit, mixture

MAX_MISFIT = 0.05
_OWNER = "ballast.PostHocEMA"
_WAY_TO_FIND = "Copy each node's files into one folder, and name it with `snapshots` (--snapshots)."


@dataclass(frozen=True)
class SavedAverage:
    """An average on disk, with a function that reads each of its tensors."""

    readers: Mapping[str, Callable[[], Any]]
    name_map: NameMap = field(default_factory=NameMap)

    def names(self) -> Collection[str]:
        return self.readers.keys()

    def whole(self, name: str) -> Any:
        return self.readers[name]()


def tracked(state: Mapping[str, Any], stored: SavedCheckpoint, owner: str) -> SavedAverage:
    """The average that a callback's state holds."""
    parsed, path = AverageState.load(state, owner), stored.path
    if not parsed.num_updates or parsed.stored is None:
        raise no_update(path)
    shapes = parsed.stored["shapes"]
    if parsed.is_in_files:
        files = ShardFiles(path, parsed.stored)
        files.check()
        return SavedAverage({name: partial(files.whole, name) for name in shapes}, parsed.name_map)
    values = parsed.stored["tensors"]
    if bad := [name for name, shape in shapes.items() if list(getattr(values.get(name), "shape", [-1])) != shape]:
        raise CheckpointError(f"The average of {names.listed(bad)} in {path} is damaged. Use another checkpoint.")
    return SavedAverage({name: partial(stored.fetch, values[name]) for name in shapes}, parsed.name_map)


def no_update(path: Location) -> CheckpointError:
    return CheckpointError(
        f"{path} was saved before the first update of the average. Use a later checkpoint, or export with --live."
    )


_Source = SavedAverage | ShardFiles
"""One of the averages that a rebuild mixes."""


@dataclass(frozen=True)
class RebuildOptions:
    """The arguments of `save_averaged` and `load_averaged` that describe a rebuild."""

    sigma_rel: float
    folder: Location | None
    max_misfit: float


def rebuilt(state: Mapping[str, Any], stored: SavedCheckpoint, options: RebuildOptions) -> SavedAverage:
    """The average of any width at the checkpoint's step, from the state and the snapshots of a `PostHocEMA`."""
    check_fields(state, _OWNER, folder=str, sigma_rels=list, every_n_steps=int, snapshots=list, averages=dict)
    rebuild = _Rebuild(state, stored, options)
    newest = rebuild.newest
    return SavedAverage({name: partial(rebuild.read, name) for name in newest.readers}, newest.name_map)


class _Rebuild:
    """Mixes the snapshots and the last averages of a `PostHocEMA` into an average of another width."""

    def __init__(self, state: Mapping[str, Any], stored: SavedCheckpoint, options: RebuildOptions) -> None:
        self._width, self._options, self._tracked_widths = (
            PowerDecay(options.sigma_rel).sigma_rel,
            options,
            state["sigma_rels"],
        )
        latest = [tracked(saved, stored, _OWNER) for saved in state["averages"].values()]
        first, self.newest = state["averages"][0], latest[0]
        self._steps = first["averaged_steps"] - first["averaged_steps"] % state["every_n_steps"]
        self._described, self._names = dict(first["average"]), self.newest.name_map
        for key in ("shapes", "dtypes"):  # A snapshot of an earlier run may have a weight under its former name.
            known = self._described[key]
            self._described[key] = {each: known[name] for each, name in self._names.items() if name in known} | known
        self._folders = _folders(state, stored.path, options.folder)
        self._sources = self._snapshots(state)
        self._sources |= {
            (self._steps, exponent(own)): each for own, each in zip(state["sigma_rels"], latest, strict=True)
        }
        self._initial_values = [(each["steps"], self._open(each)) for each in state.get("initial_values", ())]
        self._edits = state.get("edits", {})
        self._weights = cache(self._fit)

    def read(self, name: str) -> Tensor:
        found = self._readers(name)
        newest = self.newest.whole(name)
        total = torch.zeros_like(newest, dtype=torch.promote_types(newest.dtype, torch.float64))
        for read, weight in zip(found.values(), self._weights(tuple(found)), strict=True):
            total.add_(read(), alpha=weight)
        # Some weights are negative, which must not make a variance so.
        is_usable = total.isfinite() & ((total > 0) if not newest.is_complex() and (newest > 0).all() else True)
        return total.to(newest.dtype).where(is_usable, newest)

    def _readers(self, name: str) -> dict[Profile, partial[Any]]:
        """Returns a reader for each average that has the tensor.

        Before a tensor began to train, or the user last changed it, its initial value stands for each average.
        """
        edited = max(self._edits.get(each, -1) for each in self._names.spellings(name))
        initials = (self._reader(name, files) for steps, files in self._initial_values if files and steps >= edited)
        initial = next(filter(None, initials), None)
        readers = {
            (steps, power): (self._reader(name, source) if steps > min(edited, self._steps - 1) else None) or initial
            for (steps, power), source in self._sources.items()
        }
        return {profile: read for profile, read in readers.items() if read is not None}

    def _reader(self, name: str, source: _Source) -> partial[Any] | None:
        spelling = self._names.find(name, source.names())
        return None if spelling is None else partial(source.whole, spelling)

    def _snapshots(self, state: Mapping[str, Any]) -> dict[Profile, _Source]:
        wanted = [snapshot for snapshot in state["snapshots"] if snapshot["steps"] < self._steps]
        opened = {(each["steps"], exponent(each["sigma_rel"])): self._open(each) for each in wanted}
        found: dict[Profile, _Source] = {profile: files for profile, files in opened.items() if files is not None}
        where = " or ".join(dict.fromkeys(map(str, self._folders))) or f"{state['folder']}, which needs its secrets"
        if opened and not found:
            raise CheckpointError(f"None of the {len(opened)} snapshots is whole in {where}. {_WAY_TO_FIND}")
        lost = len(opened) - len(found)
        self._loss = f"{lost} of {len(opened)} snapshots are not whole in {where}." if lost else ""
        return found

    def _open(self, snapshot: Mapping[str, Any]) -> ShardFiles | None:
        """Finds a snapshot's files. They have the id of their save, so another run's cannot pass for them."""
        for folder in self._folders:
            with suppress(UnfinishedCheckpointError):
                (files := ShardFiles(folder, {**self._described, "files": snapshot["files"]})).check()
                return files
        return None

    def _fit(self, profiles: tuple[Profile, ...]) -> list[float]:
        """Returns the weights of the averages that are there, or refuses if they miss the width's profile."""
        weights, error = self._mixture(profiles, self._width)
        if error > self._options.max_misfit:
            raise self._refusal(profiles, error)
        if self._loss and len(profiles) == len(self._sources):
            log.info(f"{self._loss} The others give the width {self._width} to within {error:.1%}.")
        return weights

    def _mixture(self, profiles: tuple[Profile, ...], width: float) -> tuple[list[float], float]:
        weights = mixture(profiles, target := (self._steps, exponent(width)))
        return weights, misfit(profiles, weights, target)

    def _refusal(self, profiles: tuple[Profile, ...], error: float) -> CheckpointError:
        # A tracked width always fits, so the search for the last one that does starts there.
        fitting, unfit = min(self._tracked_widths, key=lambda own: abs(own - self._width)), self._width
        while (middle := round((fitting + unfit) / 2, 3)) not in (fitting, unfit) and abs(fitting - unfit) > 1e-3:
            fits = self._mixture(profiles, middle)[1] <= self._options.max_misfit
            fitting, unfit = (middle, unfit) if fits else (fitting, middle)
        which = "" if len(profiles) == len(self._sources) else " of the weights that began to train late"
        return CheckpointError(
            f"The {len(profiles)} stored averages{which} cannot give the width {self._width}: their best mixture "
            f"weights the steps {error:.0%} differently. {self._loss and f'{self._loss} {_WAY_TO_FIND} '}A width that "
            f"they do give is {fitting}. Take snapshots more often, or accept this with `max_misfit` (--max-misfit)."
        )


def _folders(state: Mapping[str, Any], checkpoint: Location, given: Location | None) -> list[Location]:
    """Where the snapshots may be. A stored URL gets its secrets from the checkpoint's, if the server is the same."""
    recorded = (with_secrets_of(str(checkpoint), each) for each in (state["folder"], *state.get("earlier_folders", ())))
    return ([] if given is None else [given]) + [locate(each) for each in recorded if not is_redacted(each)]
