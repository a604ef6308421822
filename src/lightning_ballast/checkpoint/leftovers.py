"""Tells what a save or a removal has left unfinished from a whole checkpoint, and removes either safely."""

import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

from lightning_ballast.checkpoint import folder_entries
from lightning_ballast.checkpoint.folder_entries import DRAFT, UNFINISHED
from lightning_ballast.errors import UnfinishedCheckpointError
from lightning_ballast.locations import (
    Location,
    Url,
    entries,
    exists,
    files_below,
    is_a_real_folder,
    modified,
    on_this_machine,
    remove_folder,
)

_DRAFT_NAME = re.compile(rf"\.{DRAFT}-[0-9a-f]{{8}}")


class _ThisProcess:
    """What tells its own drafts from those of processes that have died."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.began = time.time()
        self.drafts: set[Location] = set()
        self.cleared_folders: set[Location] = set()


_PROCESS = _ThisProcess()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.begin)


def claim(draft: Location) -> None:
    """Keeps this process from taking a draft of its own for a leftover."""
    _PROCESS.drafts.add(draft)


def draft_name() -> str:
    return f".{DRAFT}-{uuid.uuid4().hex[:8]}"


def is_draft(folder: Location) -> bool:
    return exists(folder / DRAFT)


def is_hidden_draft(place: Location) -> bool:
    return _DRAFT_NAME.fullmatch(place.name) is not None


def is_marked(folder: Location) -> bool:
    """Whether a save into this folder, or its removal, has begun and not ended."""
    return exists(folder / UNFINISHED) or is_draft(folder)


def check_finished(folder: Location) -> None:
    """Refuses a folder whose save was cut short."""
    if is_marked(folder):
        raise UnfinishedCheckpointError(
            f"The save of {folder} did not finish, so it may lack files or mix two steps. "
            "Use another checkpoint, such as `lb.latest_checkpoint` finds."
        )


def remove_checkpoint(path: Location) -> None:
    """Removes a file or a folder. From its first step on, what is left no longer counts as a checkpoint."""
    path = on_this_machine(path)
    if not (is_a_real_folder(path) if isinstance(path, Path) else path.is_dir()):
        path.unlink(missing_ok=True)
    elif isinstance(path, Url):
        (path / DRAFT).write_bytes(b"")
        folder_entries.for_each(lambda file: file.unlink(), (file for name, file in files_below(path) if name != DRAFT))
        remove_folder(path)
    else:
        try:
            path = path.rename(path.with_name(draft_name()))
        except OSError:  # It is a mounted bucket, or else the next line fails too.
            (path / DRAFT).write_bytes(b"")
            for entry in set(path.iterdir()) - {path / DRAFT}:
                remove_folder(entry) if is_a_real_folder(entry) else entry.unlink()
        remove_folder(path)


def clear_leftovers(folder: Location) -> None:
    """Removes the drafts that nobody has written to since this process began. A later one may be a live job's."""
    for entry, has_files in entries(on_this_machine(folder)).items():
        is_marked = has_files and entry.name.endswith(".ckpt") and is_draft(entry)
        if (is_marked or is_hidden_draft(entry)) and entry not in _PROCESS.drafts:
            with suppress(FileNotFoundError):  # Another job has been quicker.
                files = [file for _, file in files_below(entry)] if has_files else []
                if max(map(modified, files or [entry])) < _PROCESS.began:
                    remove_checkpoint(entry)


def clear_once(folder: Location) -> None:
    if folder not in _PROCESS.cleared_folders:
        _PROCESS.cleared_folders.add(folder)
        with suppress(OSError):
            clear_leftovers(folder)
