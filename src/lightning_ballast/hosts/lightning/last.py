"""Lets `ckpt_path="last"` find a preemption's checkpoint. Lightning resolves that word before it calls any callback."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from lightning_ballast import log
from lightning_ballast.checkpoint.latest import checkpoints_in, latest_checkpoint
from lightning_ballast.checkpoint.search import LINK_FOR_LAST, Found, newest_of
from lightning_ballast.core import Run
from lightning_ballast.errors import CheckpointError
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.savers import savers_of
from lightning_ballast.locations import Location, locate


def finding_preemptions(trainer: Any, run: Run) -> AbstractContextManager[None]:
    """Enter it in the `setup` hook, before the savers give themselves a folder that may change with each start.

    A saver's own local folder gets a link, which also tells a job's stop from those of others in a shared folder.
    """
    folders = [locate(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath]
    if (local := next((each for each in folders if isinstance(each, Path)), None)) is not None:
        run.saves.announce = lambda checkpoint: _link(local, checkpoint)

    def choose(restore: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        stops, group = run.saves.folder_of_stops, run.host.group
        if stops is not None and not (local and isinstance(stops, Path)) and _was_given_last(trainer):
            with group.failing_together():
                newest = _newest([*map(_latest_in, [stops, *folders]), _opened(path)]) if group.rank == 0 else None
            if (newest := group.gather_objects(newest)[0]) is not None:
                log.info(f'For `ckpt_path="last"`, the run goes on from {newest}.')
                path = newest
        restore(path, *args, **kwargs)

    return patches.subscribed(trainer, {patches.RESTORE_START: choose})


def behind_the_link(path: Any) -> Any:
    """Returns the newest checkpoint in place of the link, since the saver may have saved again."""
    if not (isinstance(link := locate(path), Path) and link.name == LINK_FOR_LAST and link.is_symlink()):
        return path
    folder, target = link.parent.resolve(), link.resolve()
    candidates = [_latest_in(folder)]
    if folder not in target.parents and (stop := _opened(target)) is not None:
        candidates.append(next(filter(stop.continues, checkpoints_in(target.parent, below=False)), None))
    return _newest(candidates) or str(target)


def _link(folder: Path, checkpoint: Location) -> None:
    if isinstance(checkpoint, Path):
        with suppress(OSError, ValueError):  # Not every system has links, and `latest_checkpoint` needs none.
            folder.mkdir(parents=True, exist_ok=True)
            (new := folder / f".{LINK_FOR_LAST}.new").unlink(missing_ok=True)
            new.symlink_to(os.path.relpath(checkpoint.resolve(), folder.resolve()))
            new.replace(folder / LINK_FOR_LAST)


def _was_given_last(trainer: Any) -> bool:
    """Reads the arguments of `fit` from the stack. Lightning has replaced the word, and keeps it nowhere else."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_fit_impl" and frame.f_locals.get("self") is trainer and frame.f_back:
            return any(isinstance(each, str) and each == "last" for each in frame.f_back.f_locals.get("args", ()))
    return False


def _latest_in(folder: Location) -> Found | None:
    return _opened(latest_checkpoint(str(folder)))


def _opened(path: Any) -> Found | None:
    with suppress(CheckpointError):
        return Found.at(locate(path)) if path else None
    return None


def _newest(candidates: Iterable[Found | None]) -> str | None:
    found = [each for each in candidates if each is not None]
    return str(newest_of([each for each in found if not each.is_suspect] or found).path) if found else None
