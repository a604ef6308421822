"""A folder that `lb.Loop` wrote."""

from typing import Any

from lightning_ballast.checkpoint.readers.pickles import load_file, readable
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import check_version
from lightning_ballast.locations import Location

INDEX = "loop.pt"
"""It holds all but the large tensors, and says which files have those."""


def read_loop_folder(path: Location) -> SavedCheckpoint:
    contents = load_file(path / INDEX)
    with readable(path):
        check_version(contents["loop"], "lb.Loop")
        model = contents["loop"]["model"]
        files, aliases, others = ShardFiles(path, model["tensors"]), model["aliases"], model["others"]
        keys = [*model["tensors"]["shapes"], *aliases, *others]
        optimizer_files = [ShardFiles(path, optimizer["tensors"]) for optimizer in contents["loop"]["optimizers"]]

    def read(key: str) -> Any:
        return others[key] if key in others else files.whole(aliases.get(key, key))

    def check_files() -> None:
        for each in (files, *optimizer_files):
            each.check()

    return SavedCheckpoint(path, "Loop", contents, keys, read, check_files)
