"""Finds the checkpoint to resume from, and opens as few of the others as it can."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_ballast import arguments, locations, log
from lightning_ballast.checkpoint.contents import PathLike, check_whole
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.errors import CheckpointError, NotResumableError, StorageError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, Url, entries

# A number with a point is a metric, such as `loss_step=0.31`.
_STEP, _EPOCH = (re.compile(rf"(?<![a-z]){word}[=_-]?(\d+)(?!\.?\d)") for word in ("step", "epoch"))
_SNAPSHOT = re.compile(r"[0-9a-f]{8}-step-\d{9}-width-.*")
"""A folder of `PostHocEMA`. A run has many, and listing each would take a request."""

_Series = list[list[Location]]
"""Checkpoints whose order is known without opening them. The newest come last, and equals share a list."""


def latest_checkpoint(folder: PathLike, *, verify: bool = False) -> Path | str | None:
    """Finds the checkpoint to resume from. It passes over one that is cut short or damaged, with a warning.

    It does not communicate, and the answer depends on the folder alone, so all ranks get the same.

    Args:
        folder: A path, or a URL of fsspec.
        verify: Compare all of a checkpoint with its checksums, and not only the end of each file.

    Returns:
        The whole `*.ckpt` in or below `folder` with the highest step, or None. For a URL it is a string.

    Raises:
        CheckpointError: One cannot be read for another reason. It may be the newest, so the job must not go on
            without it.
        StorageError: The folder or its store cannot be reached.
    """
    search = _Search(root := arguments.location("folder", folder))
    while newest := search.newest():
        path = max(newest, key=lambda path: (_modified(path, locations.is_folder(path)), str(path)))
        if search.is_whole(path, verify=verify):
            return path if isinstance(root, Path) else str(path)  # type: ignore[return-value]
    return None


class _Search:
    """The checkpoints in a folder, which it opens only as their steps are needed."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._series = folder, _series_in(folder)
        self._steps: dict[Location, int | None] = {}
        """Of those that have been opened. None stands for one that no run can resume from."""

    def newest(self) -> list[Location]:
        """The checkpoints with the highest step that have not been turned down."""
        for series in self._series:
            while series and all(self._step(path) is None for path in series[-1]):
                series.pop()
            if series and any(map(self._belies_its_name, series[-1])):  # Such names may count an epoch's batches.
                series[:] = [[path for equals in series for path in equals]]
        heads = [path for series in self._series if series for path in series[-1]]
        steps = {path: step for path in heads if (step := self._step(path)) is not None}
        highest = max(steps.values(), default=None)
        return [path for path, step in steps.items() if step == highest]

    def is_whole(self, path: Location, *, verify: bool) -> bool:
        try:
            check_whole(read_checkpoint(path), every_value=verify)
        except CheckpointError as error:
            self._turn_down(path, error)
        return self._steps[path] is not None

    def _belies_its_name(self, path: Location) -> bool:
        named = _STEP.search(path.name)
        return named is not None and self._step(path) not in (None, int(named[1]))

    def _step(self, path: Location) -> int | None:
        if path not in self._steps:
            try:
                stored = read_checkpoint(path)
                # Any other holds weights only, or is an export.
                resumes = stored.kind == "Loop" or {"callbacks", "loops"} <= stored.contents.keys()
                self._steps[path] = stored.contents["global_step"] if resumes else None
            except CheckpointError as error:
                self._turn_down(path, error)
        return self._steps[path]

    def _turn_down(self, path: Location, error: CheckpointError) -> None:
        if not isinstance(error, UnfinishedCheckpointError | NotResumableError):
            raise CheckpointError(f"{error} To resume without it, move it out of {self._folder}.") from error
        log.warning(f"Passing over a checkpoint. {error}")
        self._steps[path] = None


def _series_in(folder: Location) -> list[_Series]:
    found: dict[str, dict[float, list[Location]]] = {}
    for path, is_folder in _checkpoints_below(folder):
        for series, position in _places(path, is_folder):
            found.setdefault(series, {}).setdefault(position, []).append(path)
    return [[series[position] for position in sorted(series)] for series in found.values()]


def _places(path: Location, is_folder: bool) -> Iterator[tuple[str, float]]:
    """Names each series that a checkpoint is in, and tells its position in that."""
    pattern = re.sub(r"\d+", "0", path.name)
    if step := _STEP.search(path.name):
        yield pattern, int(step[1])
        if isinstance(path, Path):  # A later epoch may have overwritten a name with a low number.
            with suppress(FileNotFoundError):  # It is a link to nothing.
                yield "by time", _modified(path, is_folder)
    elif isinstance(path, Path) or not re.search(r"\d", path.name):
        yield str(path), 0
    else:  # A copy has new times, so these are a last resort for a store in which opening each checkpoint is slow.
        epoch = _EPOCH.search(path.name)
        yield str(path.parent / pattern), int(epoch[1]) if epoch else _modified(path, is_folder)


def _checkpoints_below(folder: Location) -> Iterator[tuple[Location, bool]]:
    inside = sorted(entries(folder).items())
    yield from ((path, is_folder) for path, is_folder in inside if path.name.endswith(".ckpt"))
    for path, is_folder in inside:
        if is_folder and not (path.name.endswith(".ckpt") or _SNAPSHOT.fullmatch(path.name) or _is_link(path)):
            try:
                yield from _checkpoints_below(path)
            except StorageError as error:  # A disk's root has a folder that no user may read, `lost+found`.
                if not (isinstance(path, Path) and isinstance(error.__cause__, PermissionError)):
                    raise


def _is_link(path: Location) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def _modified(path: Location, is_folder: bool) -> float:
    if isinstance(path, Path):
        return path.stat().st_mtime
    files: list[Url] = [file for file, is_inner in path.entries().items() if not is_inner] if is_folder else [path]
    return max((file.modified() for file in files), default=0)
