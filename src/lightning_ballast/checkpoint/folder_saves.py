"""Saves into a checkpoint that is a folder. Each average is one file a rank there, so no rank has to gather it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lightning_ballast.checkpoint import shard_files
from lightning_ballast.locations import Location
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import Group

_COLLECTING: ContextVar["FolderSave | None"] = ContextVar("folder save", default=None)


class FolderSave:
    """One save into a folder. All ranks take the callbacks' states inside `collecting`, and then write them."""

    def __init__(self, group: Group, prefix: str = "") -> None:
        """`prefix` starts the name of each subfolder."""
        self.group, self.prefix = group, prefix
        self.averages: list[tuple[Average, dict[str, Any]]] = []

    @staticmethod
    def under_way() -> "FolderSave | None":
        """The save that is collecting now, by which `state_dict` learns that it need not gather an average."""
        return _COLLECTING.get()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _COLLECTING.set(self)
        try:
            yield
        finally:
            _COLLECTING.reset(token)

    def add(self, average: Average, subfolder: str) -> dict[str, Any]:
        """Notes an average for `write`, and returns what the state holds in place of its values."""
        described = shard_files.describe(
            average, self.prefix + subfolder, self.group.gather_objects(uuid.uuid4().hex)[0]
        )
        self.averages.append((average, described))
        return described

    def write(self, root: Location) -> None:
        with self.group.failing_together():
            for average, described in self.averages:
                shard_files.write(average, root, described)
