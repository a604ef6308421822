"""Brings a position of format 2 into today's form. That format kept no checksums of the data."""

from dataclasses import replace
from typing import Any

import torch

from lightning_ballast.callbacks.resume.bookmark import pack, unpack
from lightning_ballast.callbacks.resume.cursor import Position
from lightning_ballast.core.generators import derive, host_state, putting_generators_back, seed_host


def from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"ranks": [_rank(rank, saved["seed"]) for rank in saved["ranks"]]}


def _rank(rank: dict[str, Any], seed: int) -> dict[str, Any]:
    progress, random_state = rank["progress"], None
    if made_in := progress["loaders_made_in"]:
        with putting_generators_back(torch.device("cpu")):
            seed_host(derive(seed, "epoch start", made_in))
            random_state = host_state()
    loaders = [each | {"kind": each["kind"].removesuffix(" with a state")} for each in rank["loaders"]]
    feeds = [_place(old, loader, progress) for old, loader in zip(unpack(rank["positions"]), loaders, strict=True)]
    positions = pack({"feeds": feeds, "making": (made_in, random_state)}, "The state of a training loader")
    return rank | {"loaders": loaders, "positions": positions}


def _place(old: dict[str, Any], loader: dict[str, Any], progress: dict[str, Any]) -> dict[str, Any]:
    epoch, passes, offset, state = old["epoch"], old["passes"], old["offset"], old.get("state")
    if is_order := "items" in loader:  # Each order was drawn to its end, or else in chunks of 4096.
        read = loader["items"] or progress["total_batches"] * loader["step_size"] // max(epoch, 1) + 4096
        counts = {tuple(each): read for each in old.get("drawn", []) if each < [epoch, passes]}
    else:
        read, first = offset, progress["loaders_made_in"]
        counts = {(each, 0): 0 for each in range(first, epoch) if state is None}
        if counts:
            counts[first, 0] = old["fetched_in_all"] - offset
    earlier: Any = tuple((*which, None, {}, None, count, is_order) for which, count in counts.items())
    position = Position(epoch, passes, offset, earlier=earlier)
    snapshot: dict[str, Any] = {"state": state, "generators": {}}
    if not offset:  # The state is then that of the last pass's end.
        return {"position": replace(position, at_start=snapshot).export(), "latest": None}
    return {
        "position": replace(position, head=None, format_2={"order": old.get("checksum")}).export(),
        "latest": snapshot | {"offset": read, "checksum": 0, "has_ended": is_order, "random": None},
    }
