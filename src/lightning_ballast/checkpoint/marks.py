"""An empty file that lies in a checkpoint's folder from before the first write of a save until after the last."""

from pathlib import Path

from lightning_ballast.errors import StorageError, UnfinishedCheckpointError

_MARK = "ballast-save-unfinished"


def mark_unfinished(folder: Path) -> None:
    if folder.is_file():  # the engine will replace it with a folder, which has no old files
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
    except OSError as error:
        raise StorageError(
            f"Cannot save to {folder}: {error.strerror}. Make room there, or give another path."
        ) from None


def mark_finished(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def check_finished(folder: Path) -> None:
    if (folder / _MARK).exists():
        raise UnfinishedCheckpointError(
            f"The save of {folder} did not finish, as its file {_MARK!r} shows, so it may mix two steps. "
            "Use an earlier checkpoint, such as `lb.latest_checkpoint` finds."
        )
