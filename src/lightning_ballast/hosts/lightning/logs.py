"""Gives a restarted run one log, with no lost and no doubled steps.

Lightning begins a new version at each start. With a fixed version, `CSVLogger` deletes its file and
`TensorBoardLogger` shows the steps since the checkpoint twice. No hook comes before a logger has opened its folder.
"""

import csv
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast.classes import is_a, is_exactly
from lightning_ballast.core import Run
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.core.journal import Journal, Logs, Rows
from lightning_ballast.errors import Preempted
from lightning_ballast.files import read_if_there, write_whole, writing
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.locations import Location, RangeReader, entries, exists, files_below, locate

_DEFAULT_FOLDER, _SET_ASIDE = "logs", "before-restart"
_EMPTY_EVENT_FILE = 128
"""The header alone has fewer bytes."""
_CONSEQUENCE = "The log may have a gap, or show some steps twice."


class TrainerLogs(Logs):
    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer: Any = trainer
        self._run, self._host = run, run.host

    @override
    @contextmanager
    def continuing(self, journal: Journal, loaded: Callable[[], Mapping[str, Any] | None]) -> Iterator[list[str]]:
        files = self._files(journal)
        for each in files.values():
            self._settle(each, journal.folder)
        folders = [each.logger.log_dir for each in files.values()]
        if self._host.group.rank != 0 or not files:
            yield folders
            return
        is_new = files.keys() != journal.logs.keys()
        journal.logs = {name: journal.logs.get(name, Rows()) for name in files}
        early: list[Callable[[], None]] | None = []

        def add(name: str, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if early is None:
                _log_and_keep(journal.logs[name], log, *args, **kwargs)
            else:
                early.append(partial(add, name, log, *args, **kwargs))

        def go_back_first(run_stage: Callable[[], Any]) -> Any:
            nonlocal early
            if is_new or self._host.resumed_from is not None or self._host.step == 0:
                journal.go_back_to(loaded())
                for name, each in files.items():
                    with keeping_records(self._host, _CONSEQUENCE):
                        each.put_back(journal.logs[name].files, partial(journal.read, name))
            waiting, early = early or [], None
            # What the set-up logs is in the log since the first start.
            for log in () if any(rows.chunks or rows.latest for rows in journal.logs.values()) else waiting:
                log()
            return run_stage()

        with ExitStack() as blocks:
            for name, each in files.items():
                journal.logs[name].measure = each.sizes
                blocks.enter_context(each.followed_by(self._trainer, partial(add, name)))
                each.log_again()
            blocks.enter_context(patches.subscribed(self._trainer, {patches.STAGE: go_back_first}))
            blocks.enter_context(_dividing_the_rows(self._trainer, journal))
            yield folders
        if self._run.error is None or isinstance(self._run.error, Preempted):
            journal.add_to_the_last_save()

    @override
    @contextmanager
    def adding_to(self, journal: Journal) -> Iterator[None]:
        with ExitStack() as blocks:
            for name, each in self._files(journal).items():
                with keeping_records(self._host, _CONSEQUENCE):
                    if name in journal.logs and exists(each.folder / each.mark):
                        blocks.enter_context(
                            each.followed_by(self._trainer, partial(_log_and_keep, journal.logs[name]))
                        )
            yield
        journal.add_to_the_last_save()

    def _files(self, journal: Journal) -> dict[str, "_LogFiles"]:
        found: dict[str, _LogFiles] = {}
        for name, kind in (("CSVLogger", _CsvFiles), ("TensorBoardLogger", _EventFiles)):
            loggers = [each for each in self._trainer.loggers if is_a(each, name)]
            found |= {f"{name} {index}": kind(each, f"ballast-{journal.run_id}") for index, each in enumerate(loggers)}
        return found

    def _settle(self, files: "_LogFiles", run_folder: Location) -> None:
        """Points the logger at the folder in which the run's log lies. Call it on all ranks."""
        logger, group, version = files.logger, self._host.group, None
        stray = files.folder
        if isinstance(run_folder, Path) and isinstance(stray, Path) and _is_the_default(logger, self._trainer):
            logger._root_dir = logger._save_dir = str(run_folder)
            logger._name, logger._version = "", _DEFAULT_FOLDER
        with keeping_records(self._host, _CONSEQUENCE):
            version = files.find_version() if group.rank == 0 else None
        if (version := group.gather_objects(version)[0]) is not None:
            logger._version = version
        with keeping_records(self._host, _CONSEQUENCE):
            if group.rank == 0:
                files.reopen()
                if stray != files.folder:
                    _remove_if_unused(stray)


class _LogFiles:
    """The files of one logger. Only rank 0 touches them."""

    def __init__(self, logger: Any, mark: str) -> None:
        self.logger, self.mark = logger, mark
        """The name of an empty file, which shows that a folder has this run's log."""

    @property
    def folder(self) -> Location:
        return locate(self.logger.log_dir)

    def find_version(self) -> int | str:
        """The version in which the run has logged before, or else the logger's own. A name is the user's choice."""
        own = self.logger.version
        if isinstance(own, int) and not exists(self.folder / self.mark):
            root, inner = locate(self.logger.root_dir), getattr(self.logger, "sub_dir", None)
            for each in entries(root.expanduser() if isinstance(root, Path) else root):
                named = re.fullmatch(r"version_([0-9]+)", each.name)
                if named and exists((each / inner if inner else each) / self.mark):
                    return int(named[1])
        return own

    def reopen(self) -> None:
        """Has the logger write to its `folder` from now on, and changes no file there."""
        if not exists(self.folder / self.mark):
            write_whole(self.folder / self.mark, b"")

    def followed_by(self, trainer: Trainer, subscriber: Callable[..., None]) -> AbstractContextManager[None]:
        raise NotImplementedError

    def log_again(self) -> None:
        """Logs once more what `put_back` would lose of the time before the run, such as a first validation."""

    def sizes(self) -> dict[str, int]:
        return {}

    def put_back(self, sizes: dict[str, int], read_rows: Callable[[], Iterator[tuple[Any, Any]]]) -> None:
        """Makes the files what they were when they had these sizes and these rows."""
        raise NotImplementedError


class _CsvFiles(_LogFiles):
    """Its file is written anew from the journal, since Lightning may have deleted it, or a kill have cut it short."""

    _earlier_rows: Sequence[dict[str, str]] = ()

    @override
    def reopen(self) -> None:
        writer = self.logger.experiment  # A new one would delete the file at once.
        writer.save()
        if not exists(self.folder / self.mark):
            self._earlier_rows = list(
                csv.DictReader(io.StringIO(read_if_there(locate(writer.metrics_file_path)).decode()))
            )
        super().reopen()
        writer.log_dir = self.logger.log_dir
        writer.metrics_file_path = str(self.folder / writer.NAME_METRICS_FILE)

    @override
    def followed_by(self, trainer: Trainer, subscriber: Callable[..., None]) -> AbstractContextManager[None]:
        return patches.subscribed(trainer, {patches.CSV_ROW: subscriber}, only=self.logger.experiment)

    @override
    def log_again(self) -> None:
        for row in self._earlier_rows:
            self.logger.experiment.log_metrics({name: text for name, text in row.items() if text}, row["step"])

    @override
    def put_back(self, sizes: dict[str, int], read_rows: Callable[[], Iterator[tuple[Any, Any]]]) -> None:
        writer = self.logger.experiment
        writer.metrics, writer.metrics_keys = [], []
        if exists(file := locate(writer.metrics_file_path)):
            file.replace(file.parent / f"{file.name}.{_SET_ASIDE}")  # type: ignore[arg-type]
        for metrics, step in read_rows():
            type(writer).log_metrics(writer, metrics, step)
        writer.save()


class _EventFiles(_LogFiles):
    """Its files are cut back, which also keeps images and histograms. The run's own have its mark in their names."""

    @override
    def reopen(self) -> None:
        super().reopen()
        logger = self.logger
        logger.experiment.close()
        suffix = logger._kwargs.get("filename_suffix", "").partition(".ballast-")[0]
        logger._experiment, logger._kwargs = None, logger._kwargs | {"filename_suffix": f"{suffix}.{self.mark}"}
        self._earlier = self._own()

    @override
    def followed_by(self, trainer: Trainer, subscriber: Callable[..., None]) -> AbstractContextManager[None]:
        return patches.subscribed(trainer, {patches.TENSORBOARD_ROW: subscriber}, only=self.logger)

    @override
    def sizes(self) -> dict[str, int]:
        self.logger.experiment.flush()
        return {name: RangeReader(file).size for name, file in self._own().items()}

    @override
    def put_back(self, sizes: dict[str, int], read_rows: Callable[[], Iterator[tuple[Any, Any]]]) -> None:
        found = {name: RangeReader(file).size for name, file in self._earlier.items()}
        are_whole = all(found.get(name, -1) >= size for name, size in sizes.items())
        for name, file in self._earlier.items():
            if found[name] > (size := sizes.get(name, 0) * are_whole):
                self._cut(file, size)
        for metrics, step in () if are_whole else read_rows():  # They may have stayed on another machine.
            type(self.logger).log_metrics(self.logger, metrics, step)

    def _cut(self, file: Location, size: int) -> None:
        """Sets the rest aside, under a name that TensorBoard passes over. The user may have gone far back."""
        aside = self.folder / _SET_ASIDE / f"{file.name.replace('tfevents', 'cut')}.from-byte-{size}.bin"
        with file.open("rb") as source, writing(aside) as draft, draft.open("wb") as rest:
            source.seek(size)
            shutil.copyfileobj(source, rest)
        if not size:
            file.unlink()
        elif isinstance(file, Path):
            os.truncate(file, size)
        else:
            file.write_bytes(file.read_bytes(0, size))

    def _own(self) -> dict[str, Location]:
        """`add_scalars` writes into subfolders, and `ModelCheckpoint` may have one there too."""
        found: dict[str, Location] = {}
        for entry, is_folder in entries(self.folder).items():
            inside = files_below(entry) if is_folder and entry.name not in ("checkpoints", _SET_ASIDE) else ()
            found |= {entry.name: entry} | {f"{entry.name}/{name}": file for name, file in inside}
        return {name: file for name, file in found.items() if name.endswith(f".{self.mark}")}


def _log_and_keep(rows: Rows, log: Callable[..., None], metrics: Any = None, step: Any = None, **named: Any) -> None:
    log(metrics := named.get("metrics_dict", metrics), step)
    rows.add(metrics, step)


def _dividing_the_rows(trainer: Any, journal: Journal) -> AbstractContextManager[None]:
    """Gives each save just the rows that a run from there would not log again."""
    validation, loop, has_validated = ExitStack(), trainer.fit_loop.epoch_loop.val_loop, False

    def with_its_row(place: str, work: Callable[..., None], *args: Any) -> None:
        """`ModelCheckpoint` saves before Lightning logs the batch or the epoch."""
        journal.move_on()
        journal.moment = f"{place}-{trainer.current_epoch}-{trainer.fit_loop.total_batch_idx}"
        work(*args)
        journal.add_to_the_last_save()

    def validate(run: Callable[[], Any]) -> Any:
        with validation:
            if not trainer.sanity_checking:
                validation.enter_context(journal.frozen())
            return run()

    def start_validation(call_hooks: Callable[..., None], *args: Any) -> None:
        if not (has_validated or trainer.sanity_checking):
            loop._seen_batches_per_dataloader.update(journal.counters)
        call_hooks(*args)

    def end_validation(call_hooks: Callable[..., None], *args: Any) -> None:
        nonlocal has_validated
        validation.close()
        if not trainer.sanity_checking:
            has_validated, journal.counters = True, dict(loop._seen_batches_per_dataloader)
        call_hooks(*args)

    subscribers: patches.Subscribers = {
        patches.BATCH: partial(with_its_row, "batch"),
        patches.EPOCH_END: partial(with_its_row, "epoch"),
        patches.EVALUATION: validate,
        patches.EVALUATION_START_HOOKS: start_validation,
        patches.EVALUATION_END_HOOKS: end_validation,
    }
    return patches.subscribed(trainer, subscribers)


def _is_the_default(logger: Any, trainer: Any) -> bool:
    """Whether it is the logger that Lightning adds by itself, or one that cannot be told from that."""
    kind = "TensorBoardLogger" if find_spec("tensorboard") or find_spec("tensorboardX") else "CSVLogger"
    place = logger.save_dir, logger.name, getattr(logger, "sub_dir", None), type(logger.version)
    is_alone = len(trainer.loggers) == 1
    return is_alone and is_exactly(logger, kind) and place == (trainer.default_root_dir, "lightning_logs", None, int)


def _remove_if_unused(folder: Location) -> None:
    """Removes the version that the logger has just opened, unless something has been written there."""
    for file in folder.glob(f"events.out.tfevents.*.{os.getpid()}.*"):
        if RangeReader(file).size < _EMPTY_EVENT_FILE:
            file.unlink()
    if isinstance(folder, Path):
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()
