"""The averages in a checkpoint on disk, read one tensor at a time."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_ballast import log, names
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.readers import SavedCheckpoint
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.errors import CheckpointError
from lightning_ballast.locations import Location, locate
from lightning_ballast.rules import PowerDecay
from lightning_ballast.rules.posthoc import Profile, exponent, misfit, mixture

_LARGEST_QUIET_MISFIT = 0.05


@dataclass(frozen=True)
class SavedAverage:
    readers: Mapping[str, Callable[[], Any]]
    aliases: Mapping[str, str]

    def names(self) -> Collection[str]:
        return self.readers.keys()

    def whole(self, name: str) -> Any:
        return self.readers[name]()


_Source = SavedAverage | ShardFiles
"""One of the averages that a rebuild mixes."""


def tracked(state: Mapping[str, Any], stored: SavedCheckpoint, owner: str) -> SavedAverage:
    parsed, path = AverageState.load(state, owner), stored.path
    if not parsed.num_updates or parsed.stored is None:
        raise no_update(path)
    shapes = parsed.stored["shapes"]
    if parsed.is_in_files:
        files = ShardFiles(path, parsed.stored)
        files.check()
        return SavedAverage({name: partial(files.whole, name) for name in shapes}, parsed.aliases)
    values = parsed.stored["tensors"]
    if bad := [name for name, shape in shapes.items() if list(getattr(values.get(name), "shape", [-1])) != shape]:
        raise CheckpointError(f"The average of {names.listed(bad)} in {path} is damaged. Use another checkpoint.")
    return SavedAverage({name: partial(stored.fetch, values[name]) for name in shapes}, parsed.aliases)


def rebuilt(
    state: Mapping[str, Any], stored: SavedCheckpoint, sigma_rel: float, folder: Location | None
) -> SavedAverage:
    """The average of that width at the checkpoint's step, from a `PostHocEMA`'s state and snapshots."""
    owner, width = "ballast.PostHocEMA", PowerDecay(sigma_rel).sigma_rel
    check_fields(state, owner, folder=str, sigma_rels=list, every_n_steps=int, snapshots=list, averages=dict)
    latest = [tracked(saved, stored, owner) for saved in state["averages"].values()]
    first = state["averages"][0]
    steps = first["averaged_steps"] - first["averaged_steps"] % state["every_n_steps"]
    aliases = latest[0].aliases
    described = dict(first["average"])
    for key in ("shapes", "dtypes"):  # A snapshot of an earlier run may have a weight under its former name.
        known = described[key]
        described[key] = {alias: known[name] for alias, name in aliases.items() if name in known} | known
    sources = _snapshots(state, folder or locate(state["folder"]), described, before=steps)
    sources |= {(steps, exponent(own)): each for own, each in zip(state["sigma_rels"], latest, strict=True)}
    target = steps, exponent(width)

    @cache
    def weights(profiles: tuple[Profile, ...]) -> list[float]:
        found = mixture(profiles, target)
        if (error := misfit(profiles, found, target)) > _LARGEST_QUIET_MISFIT:
            which = "" if len(profiles) == len(sources) else " of the weights that began to train late"
            log.warning(
                f"The {len(profiles)} stored averages{which} fit the width {width} only roughly: the profile is "
                f"{error:.0%} off. Choose a width nearer to {state['sigma_rels']}, or take snapshots more often."
            )
        return found

    other_names: dict[str, list[str]] = {}
    for alias, name in aliases.items():
        other_names.setdefault(name, []).append(alias)

    def read(name: str) -> Tensor:
        # A weight that the user's own code thawed is not in the early snapshots.
        spellings = [*other_names.get(name, ()), name]  # The last that is found counts.
        found = {profile: each for profile, source in sources.items() for each in spellings if each in source.names()}
        profiles = tuple(found)
        newest = latest[0].readers[name]()
        total = torch.zeros_like(newest, dtype=torch.promote_types(newest.dtype, torch.float64))
        for profile, weight in zip(profiles, weights(profiles), strict=True):
            total.add_(sources[profile].whole(found[profile]), alpha=weight)
        # Some weights are negative, which must not make a variance so.
        is_usable = total.isfinite() & ((total > 0) if not newest.is_complex() and (newest > 0).all() else True)
        return total.to(newest.dtype).where(is_usable, newest)

    return SavedAverage({name: partial(read, name) for name in latest[0].readers}, aliases)


def no_update(path: Location) -> CheckpointError:
    return CheckpointError(f"{path} was saved before the first update of the average. Use a later checkpoint.")


def _snapshots(
    state: Mapping[str, Any], folder: Location, described: Mapping[str, Any], before: int
) -> dict[Profile, _Source]:
    found: dict[Profile, _Source] = {}
    wanted = [snapshot for snapshot in state["snapshots"] if snapshot["steps"] < before]
    for snapshot in wanted:
        files = ShardFiles(folder, {**described, "files": snapshot["files"]})
        try:
            files.check()
        except CheckpointError:
            continue
        found[snapshot["steps"], exponent(snapshot["sigma_rel"])] = files
    if wanted and not found:
        raise CheckpointError(
            f"None of the {len(wanted)} snapshots is whole in {folder}. Copy each node's files into one folder, "
            "and name it with `snapshots`."
        )
    if len(found) < len(wanted):
        log.warning(
            f"{len(wanted) - len(found)} of {len(wanted)} snapshots are not whole in {folder}, and are left out."
        )
    return found
