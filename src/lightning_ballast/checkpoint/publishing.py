"""Makes a checkpoint appear whole or not at all: it is written as a draft, made durable, and swapped in.

A kill at any moment leaves the old checkpoint or the new one. Where one step cannot swap them, a whole one lies under
a spare name meanwhile, at which `latest_checkpoint` finds it. Only `publishing_together` communicates, so a thread
may call all the rest.
"""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lightning_ballast.checkpoint import folder_entries
from lightning_ballast.checkpoint.folder_entries import DRAFT
from lightning_ballast.checkpoint.index_checksum import add_checksum
from lightning_ballast.checkpoint.leftovers import (
    claim,
    clear_once,
    draft_name,
    is_draft,
    is_hidden_draft,
    remove_checkpoint,
)
from lightning_ballast.errors import BallastError, StorageError
from lightning_ballast.files import exchange, sync, writing
from lightning_ballast.locations import (
    Location,
    Url,
    exists,
    is_a_real_folder,
    is_folder,
    on_this_machine,
    remove_folder,
)
from lightning_ballast.strategy import Group

_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EBUSY)
"""What a mounted bucket answers, or a file that is mounted into a container by itself."""


_ON_SEVERAL_DISKS: set[Location] = set()


@dataclass(frozen=True)
class Draft:
    """A checkpoint on its way to `target`. One rank begins and publishes it, and any rank may write to its `path`."""

    target: Location
    path: Location
    """The file to write, or the folder to write into."""
    is_folder: bool

    @staticmethod
    def begin(target: Location, *, is_folder: bool) -> "Draft":
        """Makes a place to write to. The target stays as it is."""
        target = on_this_machine(target)
        with explaining(target):
            draft: Draft
            if isinstance(target, Path):
                draft = _DiskDraft.of(target, is_folder)
            else:
                draft = _MarkedFolder.of(target) if is_folder else _StoreFile.of(target)
        claim(draft._root)
        return draft

    @property
    def can_be_opened(self) -> bool:
        """Whether a reader takes it for a checkpoint before it is published, and at little cost."""
        return False

    def join(self) -> bool:
        """Tells another rank whether it is the first on a disk of its own, and so has to publish there too."""
        return False

    def publish(self) -> None:
        """Swaps it in. Call it once all ranks have written."""
        with explaining(self.target):
            if self.is_folder:
                add_checksum(self.path / ".metadata")
            self._publish()
        with suppress(OSError):  # The checkpoint is whole, and a later save removes what is left.
            _remove_spares(self.target)

    def discard(self) -> None:
        """Removes what a failed save has written. A whole copy that a swap may need stays."""
        raise NotImplementedError

    @contextmanager
    def discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise

    @property
    def _root(self) -> Location:
        return self.path

    def _publish(self) -> None:
        raise NotImplementedError

    def _check_it_was_not_cleared(self) -> None:
        if not exists(self._root / DRAFT):
            raise StorageError(
                f"Cannot save {self.target}: another job has removed its draft. Give each its own folder."
            )


@dataclass(frozen=True)
class _DiskDraft(Draft):
    """It has the target's own name, inside a hidden folder."""

    target: Path
    path: Path

    @classmethod
    def of(cls, target: Path, has_files: bool) -> Draft:
        if not has_files:
            folder_entries.make_way_for_a_file(target)
        target = target.absolute()
        home = _home_of(target) if has_files and folder_entries.is_shared(target) else target.parent
        clear_once(home)
        if has_files and not _renames_folders(home):
            return _MarkedFolder.of(target)
        draft = cls(target, home / draft_name() / (target.resolve().name if home == target else target.name), has_files)
        draft.join()
        return draft

    @property
    def can_be_opened(self) -> bool:
        return True

    def join(self) -> bool:
        with explaining(self.target):
            self._root.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._root.mkdir()
            except FileExistsError:
                return False
            (self._root / DRAFT).touch()
        return True

    def discard(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    @property
    def _root(self) -> Path:
        return self.path.parent

    def _publish(self) -> None:
        self._check_it_was_not_cleared()
        new, target, home = self.path, self.target, self._root.parent
        sync(self._root)
        if self.is_folder and folder_entries.is_shared(target):
            new.rename(spare := home / _spare_name(target))
            sync(home, below=False)
            folder_entries.overwrite(target, spare)
        elif not os.path.lexists(target) or not (self.is_folder or is_a_real_folder(target)):
            _replace(new, target)
        elif not exchange(new, target):
            target.rename(home / _spare_name(target))
            new.rename(target)
        for extra in set(self._root.iterdir()) - {new, self._root / DRAFT}:  # A user's strategy may write more.
            _replace(extra, target.parent / extra.name)
        sync(home, below=False)
        self.discard()


@dataclass(frozen=True)
class _MarkedFolder(Draft):
    """A bucket cannot rename a folder, even if it is mounted. So the target is written if it is free, else a spare."""

    @classmethod
    def of(cls, target: Location) -> Draft:
        if is_draft(target):
            remove_checkpoint(target)
        clear_once(target.parent)
        path = _home_of(target) / _spare_name(target) if exists(target) else target
        if isinstance(path, Path):
            path.mkdir(parents=True)
        (path / DRAFT).write_bytes(b"")
        return cls(target, path, is_folder=True)

    def discard(self) -> None:
        with suppress(OSError):
            if is_draft(self.path):
                remove_checkpoint(self.path)

    def _publish(self) -> None:
        self._check_it_was_not_cleared()
        if isinstance(self.path, Path):
            sync(self.path)
        (self.path / DRAFT).unlink()
        if self.path != self.target:
            folder_entries.overwrite(self.target, self.path)


@dataclass(frozen=True)
class _StoreFile(Draft):
    """An upload to a bucket appears at a stroke, so it goes to the target unless a folder lies there."""

    target: Url
    path: Url

    @classmethod
    def of(cls, target: Url) -> Draft:
        is_taken = False
        with suppress(StorageError):  # The credentials may allow no more than to add files.
            is_taken = target.is_dir()
        if is_taken:
            folder_entries.make_way_for_a_file(target)
        clear_once(target.parent)
        if target.has_real_folders:  # Such a store shows a file that is half written.
            return cls(target, target.parent / draft_name(), is_folder=False)
        return cls(target, target.parent / _spare_name(target) if is_taken else target, is_folder=False)

    def discard(self) -> None:
        with suppress(OSError):
            if is_hidden_draft(self.path):
                remove_checkpoint(self.path)

    def _publish(self) -> None:
        whole, target = self.path, self.target
        if whole != target:
            if is_hidden_draft(whole):
                whole.replace(whole := target.parent / _spare_name(target))
            remove_checkpoint(target)
            whole.replace(target)


@contextmanager
def publishing_together(group: Group, target: Location) -> Iterator[Location]:
    """Gives all ranks a folder to write into, and publishes it at rank 0's `target` when all have left the block."""
    with group.failing_together():
        begun = Draft.begin(target, is_folder=True) if group.rank == 0 else None
    draft: Draft = group.gather_objects(begun)[0]
    with ExitStack() as blocks:
        with group.failing_together():
            if publishes := group.rank == 0 or draft.join():
                blocks.enter_context(draft.discarded_on_failure())
        yield draft.path
        if group.any([publishes and group.rank > 0])[0]:
            _ON_SEVERAL_DISKS.add(target)
        with group.failing_together():
            if publishes:
                draft.publish()


def is_on_several_disks(target: Location) -> bool:
    """Whether this process has saved it with ranks that do not share its disk, and so sees only a part of it."""
    return target in _ON_SEVERAL_DISKS


def write_file(checkpoint: dict[str, Any], target: Location) -> None:
    """Saves one file as `torch.save` does. On a disk it goes neither through memory nor through TMPDIR."""
    draft = Draft.begin(target, is_folder=False)
    with draft.discarded_on_failure(), explaining(target):
        if isinstance(draft.path, Path):
            _save(checkpoint, draft.path)
        else:
            with writing(draft.path) as local:
                _save(checkpoint, local)
        draft.publish()


def copy_checkpoint(source: Location, target: Location) -> None:
    """Copies one inside its disk or store."""
    source = on_this_machine(source)
    draft = Draft.begin(target, is_folder=is_folder(source))
    with draft.discarded_on_failure(), explaining(target):
        if draft.is_folder:
            folder_entries.copy_entries(source, draft.path, folder_entries.own_entries(source))
        else:
            folder_entries.copy_file(source, draft.path)
        draft.publish()


def set_aside(path: Path) -> None:
    """Gives a checkpoint its spare name, to make way for a writer that cannot use a draft."""
    path.rename(path.with_name(_spare_name(path)))


def probe(folder: Location) -> None:
    """Makes a folder, and finds out whether it takes a file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)  # A store has no other way to tell than by writing one.
        if isinstance(folder, Path):
            try:
                (file := folder / draft_name()).write_bytes(b"probe")
            finally:
                file.unlink(missing_ok=True)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or error}. Give another folder.") from None


@contextmanager
def explaining(target: Location) -> Iterator[None]:
    """Turns a failure of the disk into a `StorageError`."""
    try:
        yield
    except BallastError:
        raise
    except OSError as error:
        room = "there and in TMPDIR" if isinstance(target, Url) else "there"
        raise StorageError(
            f"Cannot save {target}: {error.strerror or error}. Make room {room}, or give another path."
        ) from error


def _save(checkpoint: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch raises this when it closes an archive after a failed write.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _home_of(target: Any) -> Any:
    """Where the spare of a folder lies. One that is no `*.ckpt` may be a whole volume, with no room beside it."""
    return target if is_folder(target) and not target.name.endswith(".ckpt") else target.parent


def _remove_spares(target: Location) -> None:
    for home in dict.fromkeys([_home_of(target), target.parent]):
        spares: list[Location] = [*home.glob(f"{glob.escape(target.name)}.spare-{'[0-9a-f]' * 8}.ckpt")]
        for spare in spares:
            remove_checkpoint(spare)


@cache
def _renames_folders(home: Path) -> bool:
    """Tries it once for each place, with a folder that is not empty."""
    trial, renamed = home / draft_name(), home / draft_name()
    try:
        trial.mkdir(parents=True)
        (trial / DRAFT).touch()
        with suppress(OSError):  # Each kind of mount has its own number for a refusal.
            trial.rename(renamed)
            return True
        return False
    finally:
        for each in (trial, renamed):
            remove_folder(each)


def _replace(new: Path, target: Path) -> None:
    try:
        new.replace(target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME or is_folder(new):
            raise
        shutil.copyfile(new, target)


def _spare_name(target: Location) -> str:
    return f"{target.name}.spare-{uuid.uuid4().hex[:8]}.ckpt"
