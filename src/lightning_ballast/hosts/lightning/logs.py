"""Gives a restarted run one log, with no lost and no doubled steps.

Lightning begins a new version at each start. With a fixed version, `CSVLogger` deletes its file and
`TensorBoardLogger` shows the steps since the checkpoint twice. No hook comes before a logger has opened its folder.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_ballast.classes import is_a, is_exactly
from lightning_ballast.core import Run
from lightning_ballast.core.incidents import keeping_records
from lightning_ballast.core.journal import Journal, Logs, Rows
from lightning_ballast.errors import Preempted
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.log_files import CsvFiles, EventFiles, LogFiles, remove_if_unused
from lightning_ballast.hosts.lightning.savers import savers_of
from lightning_ballast.locations import Location, exists, locate

_DEFAULT_FOLDER = "logs"
_CONSEQUENCE = "The log may have a gap, or show some steps twice."


class LightningLogs(Logs):
    """`Logs` for Lightning's loggers, which Fabric has too."""

    def __init__(self, owner: Any, run: Run) -> None:
        """`owner` is the Trainer or the Fabric, or None for a `Loop` that has no loggers."""
        self._owner, self._run, self._host = owner, run, run.host
        self._go_back: Callable[[], None] | None = None

    @override
    def go_back(self) -> None:
        go_back, self._go_back = self._go_back, None
        if go_back is not None:
            go_back()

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

        def go_back() -> None:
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

        self._go_back = go_back
        with ExitStack() as blocks:
            for name, each in files.items():
                journal.logs[name].measure = each.sizes
                blocks.enter_context(each.followed_by(self._owner, partial(add, name)))
                each.log_again()
            blocks.enter_context(self._following_the_loop(journal))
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
                        blocks.enter_context(each.followed_by(self._owner, partial(_log_and_keep, journal.logs[name])))
            yield
        journal.add_to_the_last_save()

    def _files(self, journal: Journal) -> dict[str, LogFiles]:
        found: dict[str, LogFiles] = {}
        for name, kind in (("CSVLogger", CsvFiles), ("TensorBoardLogger", EventFiles)):
            loggers = [each for each in getattr(self._owner, "loggers", ()) if is_a(each, name)]
            found |= {f"{name} {index}": kind(each, f"ballast-{journal.run_id}") for index, each in enumerate(loggers)}
        return found

    def _settle(self, files: LogFiles, run_folder: Location) -> None:
        """Points the logger at the folder in which the run's log lies. Call it on all ranks."""
        logger, group, version = files.logger, self._host.group, None
        stray = files.folder
        if isinstance(run_folder, Path) and isinstance(stray, Path) and self._is_the_default(logger):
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
                    remove_if_unused(stray)

    def _is_the_default(self, logger: Any) -> bool:
        return False

    def _following_the_loop(self, journal: Journal) -> AbstractContextManager[None]:
        """Tells the journal when work begins that a run from the last save would do again."""

        def note(activity: str) -> None:
            if activity == "backward":
                journal.move_on()
                journal.moment = str(self._host.step)

        self._host.activity.subscribers.append(note)
        return nullcontext()


class TrainerLogs(LightningLogs):
    @override
    def _settle(self, files: LogFiles, run_folder: Location) -> None:
        """Takes the savers along to which an evaluation before `fit` has given a folder in the new version."""
        version = files.folder.parent if getattr(files.logger, "sub_dir", None) else files.folder
        super()._settle(files, run_folder)
        for saver in savers_of(self._owner) if files.logger is self._owner.logger else ():
            is_unused = not (saver.best_model_path or saver.last_model_path)
            if is_unused and saver.dirpath is not None and locate(saver.dirpath) == version / "checkpoints":
                saver.dirpath = None  # Its `setup` comes next, and asks the logger again.

    @override
    def _is_the_default(self, logger: Any) -> bool:
        """Whether it is the logger that Lightning adds by itself, or one that cannot be told from that."""
        kind = "TensorBoardLogger" if find_spec("tensorboard") or find_spec("tensorboardX") else "CSVLogger"
        place = getattr(logger, "save_dir", None), logger.name, getattr(logger, "sub_dir", None), type(logger.version)
        usual = self._owner.default_root_dir, "lightning_logs", None, int
        return len(self._owner.loggers) == 1 and is_exactly(logger, kind) and place == usual

    @override
    @contextmanager
    def _following_the_loop(self, journal: Journal) -> Iterator[None]:
        def go_back_first(run_stage: Callable[[], Any]) -> Any:  # A `fit` with nothing left to do never starts.
            self.go_back()
            return run_stage()

        with patches.subscribed(self._owner, {patches.STAGE: go_back_first}), _dividing_the_rows(self._owner, journal):
            yield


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
