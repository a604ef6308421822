"""What a run has logged, kept so that a restart can put its log back to just where the checkpoint was saved.

A checkpoint holds the latest rows itself, and names the chunks in the run's folder that hold the earlier ones. Chunks
never change, so each checkpoint keeps its own past, also after the run has gone back to an older one.
"""

import json
import re
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from lightning_ballast import log
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core.capabilities import Capability
from lightning_ballast.errors import CheckpointError
from lightning_ballast.files import read_if_there, write_whole
from lightning_ballast.locations import Location

FOLDER = "ballast_journal"
_LATE_ROWS = "after_the_save.json"
_CHUNK = re.compile(r"[0-9a-f]{32}\.jsonl")
_CHUNK_SIZE = 1 << 18


@dataclass
class Rows:
    """What one logger has been given."""

    chunks: list[str] = field(default_factory=list)
    latest: list[str] = field(default_factory=list)
    """Those that no chunk holds yet, each as a line of JSON."""
    files: dict[str, int] = field(default_factory=dict)
    """The sizes of the logger's files, if it only ever appends to them."""
    measure: Callable[[], dict[str, int]] = dict
    """It flushes the logger, and returns those sizes."""
    saved: int = 0
    """How many of the `latest` the last save holds."""

    def add(self, metrics: Mapping[str, Any], step: Any) -> None:
        named = {str(name): value for name, value in metrics.items()}
        self.latest.append(json.dumps([step, named], separators=(",", ":"), default=_plain) + "\n")


class Journal:
    """The rows of each of a run's loggers. Only rank 0 has any."""

    def __init__(self, folder: Location, run_id: str) -> None:
        self.folder, self.run_id = folder, run_id
        self.logs: dict[str, Rows] = {}
        self.counters: dict[int, int] = {}
        """The next steps of rows that the host numbers apart, such as those of each validation loader's batches."""
        self.moment = ""
        """Where the run stands. The host keeps it current, so that it tells one save from another."""
        self._last_save: str | None = None
        self._branch, self._frozen, self._has_warned = uuid.uuid4().hex, False, False

    def save(self) -> dict[str, Any]:
        """Returns the state for a checkpoint."""
        if not self._frozen:
            self._catch_up()
        self._last_save = f"{self._branch}-{self.moment}-{[(len(e.chunks), e.saved) for e in self.logs.values()]}"
        logs = {
            name: {"chunks": list(rows.chunks), "latest": "".join(rows.latest[: rows.saved]), "files": dict(rows.files)}
            for name, rows in self.logs.items()
        }
        return {"run_id": self.run_id, "save": self._last_save, "logs": logs, "counters": dict(self.counters)}

    def go_back_to(self, saved: Mapping[str, Any] | None) -> None:
        """Takes what `save` has returned. With None, or with another run's state, the logs begin empty."""
        is_own = saved is not None and saved["run_id"] == self.run_id
        self._branch, self._last_save = uuid.uuid4().hex, saved["save"] if saved and is_own else None
        logs, late = saved["logs"] if saved and is_own else {}, self._late_rows()
        self.counters = dict(saved["counters"]) if saved and is_own else {}
        for name, rows in self.logs.items():
            own = logs.get(name, {"chunks": [], "latest": "", "files": {}})
            rows.chunks, rows.latest, rows.files = list(own["chunks"]), own["latest"].splitlines(True), own["files"]
            rows.saved = len(rows.latest)
            if name in late:
                rows.latest, rows.files = rows.latest + late[name]["latest"].splitlines(True), late[name]["files"]

    def read(self, name: str) -> Iterator[tuple[dict[str, Any], Any]]:
        """Gives the metrics and the step of each of a log's rows."""
        rows = self.logs[name]
        for chunk in rows.chunks:
            if not (data := read_if_there(path := self.folder / FOLDER / chunk)):
                log.warning(f"{path} is missing, so the log has a gap.")
            yield from _parsed(data.splitlines())
        yield from _parsed(rows.latest)

    def add_to_the_last_save(self) -> None:
        """Gives that save the rows that have come since, for the case that a run from there would not log them."""
        if self._last_save is None or self._frozen or not any(e.latest[e.saved :] for e in self.logs.values()):
            return
        with self._tolerating():
            logs = {
                name: {"chunks": [], "latest": "".join(rows.latest[rows.saved :]), "files": rows.measure()}
                for name, rows in self.logs.items()
            }
            late = {"run_id": self.run_id, "save": self._last_save, "logs": logs, "counters": {}}
            write_whole(self.folder / FOLDER / _LATE_ROWS, json.dumps(late).encode())

    def move_on(self) -> None:
        """Notes that work begins which a run from the last save would do again."""
        self._last_save = None

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """A save inside the block lacks the block's rows. It is for work that a resume begins anew."""
        self.move_on()
        self._catch_up()
        self._frozen = True
        try:
            yield
        finally:
            self._frozen = False
            self.move_on()

    def _catch_up(self) -> None:
        for rows in self.logs.values():
            rows.files = {"unknown": 0}  # No such file is ever found, so a restart would go by the rows.
            with self._tolerating():
                rows.files = rows.measure()
            if sum(map(len, rows.latest)) > _CHUNK_SIZE:
                with self._tolerating():  # The checkpoints then hold more rows themselves.
                    write_whole(
                        self.folder / FOLDER / (name := f"{uuid.uuid4().hex}.jsonl"), "".join(rows.latest).encode()
                    )
                    rows.chunks, rows.latest = [*rows.chunks, name], []
            rows.saved = len(rows.latest)

    def _late_rows(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, CheckpointError):
            if self._last_save is not None:
                check_journal(late := json.loads(read_if_there(self.folder / FOLDER / _LATE_ROWS)), _LATE_ROWS)
                return late["logs"] if late["save"] == self._last_save else {}
        return {}

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store and each logger has errors of its own.
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"Cannot keep the journal of the log: {error!r}. The run goes on.")


class Logs(Capability):
    """The files of the host's loggers."""

    purpose = "to reach the loggers' files"

    @abstractmethod
    def continuing(
        self, journal: Journal, loaded: Callable[[], Mapping[str, Any] | None]
    ) -> AbstractContextManager[list[str]]:
        """Has the loggers go on where the run's earlier starts have logged, and gives their folders.

        Enter it on all ranks, in `prepare`.
        """

    @abstractmethod
    def go_back(self) -> None:
        """Puts their files back to the state that `loaded` returns. Only the first call counts."""

    @abstractmethod
    def adding_to(self, journal: Journal) -> AbstractContextManager[None]:
        """Keeps the rows of an evaluation that follows the training, if it goes to the same loggers."""


def check_journal(saved: Any, owner: str) -> None:
    check_fields(saved, owner, run_id=str, save=str, logs=dict, counters=dict)
    for rows in saved["logs"].values():
        check_fields(rows, owner, chunks=list, latest=str, files=dict)
        check_fields(rows["files"], owner, **dict.fromkeys(map(str, rows["files"]), int))
        if not all(isinstance(name, str) and _CHUNK.fullmatch(name) for name in rows["chunks"]):
            raise CheckpointError(
                f"The state of {owner} is damaged: it names {rows['chunks']}. Use another checkpoint."
            )


def _parsed(lines: list[str] | list[bytes]) -> Iterator[tuple[dict[str, Any], Any]]:
    for line in lines:
        with suppress(ValueError):
            step, metrics = json.loads(line)
            yield metrics, step


def _plain(value: Any) -> Any:
    """A tensor's or an array's number, or else the text that a logger would write."""
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):
        return value.item()
    return str(value)
