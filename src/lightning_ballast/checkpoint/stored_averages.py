"""The averages in a checkpoint on disk, read one tensor at a time."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_ballast import names
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.readers import SavedCheckpoint
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.errors import CheckpointError
from lightning_ballast.locations import Location
from lightning_ballast.names import NameMap


@dataclass(frozen=True)
class SavedAverage:
    readers: Mapping[str, Callable[[], Any]]
    name_map: NameMap = field(default_factory=NameMap)

    def names(self) -> Collection[str]:
        return self.readers.keys()

    def whole(self, name: str) -> Any:
        return self.readers[name]()


def tracked(state: Mapping[str, Any], stored: SavedCheckpoint, owner: str) -> SavedAverage:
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
