"""Tells a checkpoint's own files in a folder from the user's, and copies or overwrites just those."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lightning_ballast import log, names
from lightning_ballast.errors import StorageError
from lightning_ballast.files import sync
from lightning_ballast.locations import Location, Url, entries, files_below, is_file, is_folder, remove_folder

DRAFT = "ballast-draft"
"""A folder with this file is no checkpoint, since it is being written or removed."""
UNFINISHED = "ballast-save-unfinished"
"""A folder with this file was a checkpoint, and is being overwritten."""
_SHARDED = re.compile(r"\.metadata(\.tmp)?|meta\.pt|__\d+_\d+\.distcp")
_DEEPSPEED = re.compile(r"latest|checkpoint/|zero_to_\w+\.py")
_BALLAST = re.compile(rf"loop\.pt|loop-[0-9a-f]{{8}}-.*/|ballast\.[A-Z].*/|{UNFINISHED}")
"""In these patterns a folder's name ends in a slash."""
_REQUESTS_AT_ONCE = 16


def own_entries(folder: Location) -> set[str]:
    """The names of what an engine, a `Loop` or an average has put there.

    Outside a `*.ckpt`, a name such as `checkpoint` counts only together with the other files of its engine.
    """
    listed = {entry.name + "/" * has_files for entry, has_files in entries(folder).items()}
    signs = {_BALLAST: set(), _SHARDED: {".metadata"}, _DEEPSPEED: {"latest", "checkpoint/"}}
    patterns = [pattern for pattern, needed in signs.items() if needed <= listed or folder.name.endswith(".ckpt")]
    return {name.rstrip("/") for name in listed if any(pattern.fullmatch(name) for pattern in patterns)}


def is_shared(target: Path) -> bool:
    """Whether it is a folder that must stay where it is, since it is more than a checkpoint's."""
    if not is_folder(target):
        return False
    if target.name.endswith(".ckpt"):
        return not target.is_symlink() and bool(_users_entries(target))
    return bool(_users_entries(target)) or not entries(target) or target.is_symlink() or os.path.ismount(target)


def make_way_for_a_file(target: Location) -> None:
    """Keeps the user's files from going with a checkpoint's folder, and refuses any other folder that has some."""
    is_a_link = isinstance(target, Path) and target.is_symlink()
    if is_a_link or not is_folder(target) or not (others := _users_entries(target)):
        return
    if not target.name.endswith(".ckpt"):
        raise StorageError(
            f"Cannot save one file as {target}: that folder holds {names.listed(others)}, which no checkpoint has. "
            "Move that away, or give another path."
        )
    kept = target.parent / f"{target.name}.files-{uuid.uuid4().hex[:8]}"
    copy_entries(target, kept, others)
    log.warning(f"One file replaces the folder {target}, so {names.listed(others)} from there is now in {kept}.")


def overwrite(target: Location, whole: Location) -> None:
    """Fills a folder that cannot be swapped from `whole`, which stands in for it meanwhile. The user's files stay."""
    if is_file(target) or (isinstance(target, Path) and target.is_symlink() and target.name.endswith(".ckpt")):
        target.unlink()
    if isinstance(target, Path):
        target.mkdir(exist_ok=True)
    (target / UNFINISHED).write_bytes(b"")
    if isinstance(target, Path):
        sync(target, below=False)
    new = {entry.name for entry in entries(whole)}
    replaced = (new | own_entries(target)) - {UNFINISHED}
    for entry, has_files in entries(target).items():
        if entry.name in replaced:
            remove_folder(entry) if has_files else entry.unlink()
    copy_entries(whole, target, new)
    if isinstance(target, Path):
        for name in new:
            sync(target / name)
        sync(target, below=False)
    (target / UNFINISHED).unlink()


def copy_entries(source: Location, target: Location, wanted: Collection[str]) -> None:
    files: list[tuple[str, Location]] = []
    for entry, has_files in entries(source).items():
        if entry.name in wanted and has_files:
            files += [(f"{entry.name}/{name}", file) for name, file in files_below(entry)]
        elif entry.name in wanted:
            files.append((entry.name, entry))
    for_each(lambda named: copy_file(named[1], target / named[0]), files)


def copy_file(source: Any, target: Location) -> None:
    """Copies inside a disk or a store, by a hard link or by the store's own means."""
    if isinstance(target, Url):
        source.copy(target)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def for_each(request: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Makes several requests at once, since a folder may have a file for each of a thousand ranks."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, items))


def _users_entries(folder: Location) -> list[str]:
    """What a folder holds beside a checkpoint. A hidden file in a `*.ckpt` is a system's litter, as `.DS_Store` is."""
    others = {entry.name for entry in entries(folder)} - own_entries(folder) - {DRAFT}
    return sorted(name for name in others if not (name.startswith(".") and folder.name.endswith(".ckpt")))
