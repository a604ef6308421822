"""One rank's part of a checkpoint, in host memory, and its way from there to a disk or a store."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_ballast.checkpoint import shard_files
from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.checkpoint.publishing import Draft, explaining
from lightning_ballast.checkpoint.readers import check_file
from lightning_ballast.checkpoint.staged_archive import LaterTensor, StagedArchive
from lightning_ballast.errors import StorageError
from lightning_ballast.files import scratch_folder, writing
from lightning_ballast.locations import Location, Url, files_below, is_folder
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.staging import Staging
from lightning_ballast.strategy import Adapter, Group
from lightning_ballast.strategy.background_job import BackgroundJob
from lightning_ballast.strategy.versions import importing


class StagedSave:
    """A host adds the contents on the training's thread, and none of that communicates. Any thread may then `write`."""

    def __init__(self, group: Group, staging: Staging) -> None:
        self.group, self._staging = group, staging
        self.for_one_file = _AveragesForOneFile(group)
        """Takes the callbacks' averages if the checkpoint is one file."""
        self._is_folder = True
        self._one_file: StagedArchive | None = None
        self._writers: list[Callable[[Path], None]] = []
        """Each writes some files into a local folder, and reads them back."""
        self._write_index: Callable[[Location, Path], None] | None = None
        self._drafts: list[Draft] = []

    def add_file(self, name: str, contents: Any, check: Callable[[Path], object] = check_file) -> None:
        """Adds a file of the folder, as `torch.save` would write it. Bytes are written as they are."""
        if isinstance(contents, bytes):
            self._writers.append(lambda folder: _write_bytes(contents, folder / name))
        else:
            archive = StagedArchive(contents, self._staging)
            self._writers.append(lambda folder: _write_archive(archive, folder / name, check))

    def add_averages(self, folder_save: FolderSave) -> None:
        for average, described in folder_save.averages:
            copy = Average(average.group, self._staging.parts(average.parts))
            self._writers.append(partial(_write_average, copy, described))

    def add_shards(self, state: Mapping[str, Any], adapter: Adapter) -> None:
        """Adds the files of `torch.distributed.checkpoint`."""
        with importing("sharded checkpoints"):
            from lightning_ballast.checkpoint.staged_shards import StagedShards
        shards = StagedShards(state, adapter, self._staging)
        self._writers.append(shards.write)
        self._write_index = shards.write_index

    def make_one_file(self, contents: Any) -> None:
        """Makes the checkpoint one file, with rank 0's `contents`."""
        self._is_folder = False
        self.add_averages(self.for_one_file)
        if self.group.rank == 0:
            self._one_file = StagedArchive(contents, self._staging)

    def write(self, target: Location, job: BackgroundJob, try_to_open: Callable[[Location], None]) -> None:
        """Writes, verifies and publishes the checkpoint. All ranks call it, as the work of `job`."""
        self._staging.wait()
        with explaining(target), _as_the_disks_error():
            if self._is_folder:
                self._write_folder(target, job)
            elif self._writers:
                self.for_one_file.folder = self._write_folder(target.parent / f"parts-of-{target.name}", job)
            if self.group.rank != 0:
                return
            if self._one_file is not None:
                self._drafts.append(Draft.begin(target, is_folder=False))
                with _locally(self._drafts[-1].path) as file:
                    _write_archive(self._one_file, file, check_file)
            _publish(self._drafts[-1], try_to_open)
            self._drafts.pop()
            self.discard()

    def discard(self) -> None:
        """Removes the drafts that are left."""
        while self._drafts:
            self._drafts.pop().discard()

    def _write_folder(self, target: Location, job: BackgroundJob) -> Location:
        route = job.from_rank_0(partial(self._begin_folder, target))
        folder = Path(route) if isinstance(route, str) else target.parent / "/".join(route)
        if isinstance(folder, Path) and not is_folder(folder):
            raise StorageError(
                f"Rank {self.group.rank} does not see {target.parent}. Give a folder that all ranks share."
            )
        for writer in self._writers:
            _write_into(folder, writer)
        job.meet()
        if self.group.rank == 0 and self._write_index is not None:
            _write_into(folder, partial(self._write_index, folder))
        return folder

    def _begin_folder(self, target: Location) -> str | list[str]:
        """Returns the draft's path, or the names that lead to it in a store, since a URL may hold a secret."""
        self._drafts.append(draft := Draft.begin(target, is_folder=True))
        if isinstance(folder := draft.path, Url):
            return [folder.name] if folder.parent == target.parent else [target.name, folder.name]
        folder.mkdir(exist_ok=True)
        return str(folder)


class _AveragesForOneFile(FolderSave):
    """Spares the step the gather of an average. The ranks write their parts to files, which rank 0 then joins."""

    folder: Location

    @override
    def add(self, average: Average, subfolder: str) -> dict[str, Any]:
        tensors: Mapping[str, Tensor | LaterTensor]
        if average.replicated:
            tensors = {name: part.values.contiguous() for name, part in average.parts.items()}
        else:
            described, opened = super().add(average, subfolder), list[shard_files.ShardFiles]()

            def read(name: str) -> Tensor:
                if not opened:
                    opened.append(shard_files.ShardFiles(self.folder, described))
                return opened[0].whole(name)

            tensors = {
                name: LaterTensor(part.layout.shape, part.values.dtype, partial(read, name))
                for name, part in average.parts.items()
            }
        return shard_files.shapes_and_dtypes(average) | {"tensors": tensors if self.group.rank == 0 else {}}


def _publish(draft: Draft, try_to_open: Callable[[Location], None]) -> None:
    """Opens the checkpoint as a restart will. A bucket's draft is marked as unreadable, so there that comes last."""
    if draft.can_be_opened:
        try_to_open(draft.path)
    draft.publish()
    if not draft.can_be_opened:
        try_to_open(draft.target)


def _write_into(folder: Location, writer: Callable[[Path], None]) -> None:
    if isinstance(folder, Path):
        writer(folder)
        return
    with scratch_folder() as local:
        writer(local)
        for name, _ in files_below(local):
            (folder / name).upload(local / name)


@contextmanager
def _locally(file: Location) -> Iterator[Path]:
    if isinstance(file, Path):
        yield file
    else:
        with writing(file) as local:
            yield local


def _write_bytes(data: bytes, path: Path) -> None:
    path.write_bytes(data)
    if data.startswith(b"#!"):
        path.chmod(path.stat().st_mode | 0o111)


def _write_archive(archive: StagedArchive, path: Path, check: Callable[[Path], object]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        archive.write(file)
        file.flush()
        os.fsync(file.fileno())
    check(path)


def _write_average(average: Average, described: dict[str, Any], folder: Path) -> None:
    shard_files.write(average, folder, described)
    rank = average.group.rank
    shard_files.ShardFiles(folder, described).check(every_value=True, share=slice(rank, rank + 1))


@contextmanager
def _as_the_disks_error() -> Iterator[None]:
    """torch raises an error of its own when it closes an archive after a failed write."""
    try:
        yield
    except RuntimeError as error:
        raise error.__context__ if type(error.__context__) is OSError else error from None
