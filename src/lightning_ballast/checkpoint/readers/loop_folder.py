"""A folder that `lb.Loop` wrote."""

from functools import partial
from typing import Any

from lightning_ballast.checkpoint.readers.pickles import readable
from lightning_ballast.checkpoint.readers.saved import SavedCheckpoint, SavedOptimizer
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import check_version
from lightning_ballast.locations import Location
from lightning_ballast.names import NameMap
from lightning_ballast.strategy.optimizer_state import LazyTensor

INDEX = "loop.pt"
"""It holds all but the large tensors, and says which files have those."""


def read_loop_folder(path: Location, index: dict[str, Any]) -> SavedCheckpoint:
    with readable(path):
        check_version(own := index["loop"], "lb.Loop")
        model, shapes = own["model"], own["model"]["tensors"]["shapes"]
        files, others = ShardFiles(path, model["tensors"]), model["others"]
        name_map = NameMap(shapes, model["aliases"])
        optimizers = [(each, ShardFiles(path, each["tensors"])) for each in own["optimizers"]]

    def check_files() -> None:
        for each in (files, *(their_files for _, their_files in optimizers)):
            each.check()

    return SavedCheckpoint(
        path,
        "Loop",
        index,
        [*name_map, *others],
        read=lambda key: others[key] if key in others else files.whole(name_map[key]),
        check_files=check_files,
        optimizers=lambda: [_optimizer(*each) for each in optimizers],
        written_by="Loop",
        loss_scale=lambda: own["scaler"],
        shapes={key: shapes[name] for key, name in name_map.items()},
        read_part=lambda key, layout, rank: files.read(name_map[key], layout, rank),
    )


def is_a_schedulers(state: Any) -> bool:
    """Whether an entry of a `Loop`'s `state` is the `state_dict` of one of torch's learning rate schedulers."""
    return isinstance(state, dict) and ("last_epoch" in state or "_schedulers" in state)


def _optimizer(described: dict[str, Any], files: ShardFiles) -> SavedOptimizer:
    state = {name: dict(fields) for name, fields in described["small"].items()}
    for key, shape in described["tensors"]["shapes"].items():
        name, _, field = key.rpartition("/")
        state.setdefault(name, {})[field] = LazyTensor(
            tuple(shape), partial(files.whole, key), partial(files.read, key)
        )
    groups = zip(described["param_groups"], described["names"], strict=True)
    saved = {
        "state": described.get("others", {}) | state,
        "param_groups": [{**g, "params": held} for g, held in groups],
    }
    return SavedOptimizer.from_state_dict(saved, kind=described["kind"])
