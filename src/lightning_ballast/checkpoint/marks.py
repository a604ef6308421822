"""An empty file that lies in a checkpoint's folder from before the first write of a save until after the last."""

from pathlib import Path

from lightning_ballast.errors import StorageError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, Url, exists, is_file

MARK = "ballast-save-unfinished"


def mark_unfinished(folder: Location) -> None:
    if is_file(folder):
        if isinstance(folder, Path):  # The engine will replace it with a folder, which has no old files.
            return
        folder.unlink()
    if isinstance(folder, Url):
        (folder / MARK).write_bytes(b"")
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARK).touch()
    except OSError as error:
        raise StorageError(
            f"Cannot save to {folder}: {error.strerror}. Make room there, or give another path."
        ) from None


def mark_finished(folder: Location) -> None:
    (folder / MARK).unlink(missing_ok=True)


def check_finished(folder: Location) -> None:
    if exists(folder / MARK):
        raise UnfinishedCheckpointError(
            f"The save of {folder} did not finish, as its file {MARK!r} shows, so it may mix two steps. "
            "Use an earlier checkpoint, such as `lb.latest_checkpoint` finds."
        )
