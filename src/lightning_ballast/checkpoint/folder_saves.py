"""Saves into a checkpoint that is a folder. Each average is one file a rank there, so no rank has to gather it."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lightning_ballast.checkpoint import shard_files
from lightning_ballast.errors import StorageError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, Url, exists, files_below, is_file, remove_folder
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import Group

_MARK = "ballast-save-unfinished"
"""An empty file that lies in a checkpoint's folder from before the first write of a save until after the last."""
_COLLECTING: ContextVar["FolderSave | None"] = ContextVar("folder save", default=None)


class FolderSave:
    """One save into a folder. All ranks take the callbacks' states inside `collecting`, and then write them."""

    def __init__(self, group: Group, prefix: str = "") -> None:
        """`prefix` starts the name of each subfolder."""
        self.group, self.prefix = group, prefix
        self._files: list[tuple[Average, dict[str, Any]]] = []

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
        self._files.append((average, described))
        return described

    def write(self, root: Location) -> None:
        with self.group.failing_together():
            for average, described in self._files:
                shard_files.write(average, root, described)

    def write_in_place(self, root: Path, write_the_rest: Callable[[], None]) -> None:
        """Writes into a folder that the engine overwrites. It is marked as unfinished until all ranks are done."""
        group = self.group
        with group.failing_together():
            if group.rank == 0:
                _mark_unfinished(root)
                self._remove_earlier_averages(root)
        write_the_rest()
        group.wait_for_all()
        self.write(root)
        if group.rank == 0:
            (root / _MARK).unlink(missing_ok=True)

    def upload(self, root: Url, the_rest: Path) -> None:
        """Writes to a store, with this rank's engine files from `the_rest`. The mark stands in for an atomic rename."""
        group = self.group
        group.wait_for_all()  # An earlier save stays whole until every rank has its files ready.
        with group.failing_together():
            if group.rank == 0:
                _mark_unfinished(root)
                self._remove_earlier_averages(root)
        with group.failing_together():
            for name, _ in files_below(the_rest):
                (root / name).upload(the_rest / name)
        self.write(root)
        with group.failing_together():
            if group.rank == 0:
                (root / _MARK).unlink(missing_ok=True)

    def _remove_earlier_averages(self, root: Location) -> None:
        for _, described in self._files:
            remove_folder(shard_files.file_of(root, described, 0).parent)


def check_finished(folder: Location) -> None:
    """Refuses a folder whose save was cut short."""
    if exists(folder / _MARK):
        raise UnfinishedCheckpointError(
            f"The save of {folder} did not finish, as its file {_MARK!r} shows, so it may mix two steps. "
            "Use an earlier checkpoint, such as `lb.latest_checkpoint` finds."
        )


def _mark_unfinished(folder: Location) -> None:
    if is_file(folder):
        if isinstance(folder, Path):  # The engine will replace it with a folder, which has no old files.
            return
        folder.unlink()
    if isinstance(folder, Url):
        (folder / _MARK).write_bytes(b"")
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
    except OSError as error:
        raise StorageError(
            f"Cannot save to {folder}: {error.strerror}. Make room there, or give another path."
        ) from None
