"""The record of a run's attempts. An attempt is one start of the job, and lasts until the job ends or is killed.

Each has a file of two lines, both an `Attempt`. The thread that trains rewrites the first at each step, and the
heartbeat's thread rewrites the second. So neither waits for the other, and a torn line leaves one that is whole.
Beside it may lie the `Ending` of the first rank that has failed.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from lightning_ballast.core.activity import SECTIONS
from lightning_ballast.locations import Location, entries

FOLDER = "ballast_attempts"
FIRST_LINE_SIZE = 1024
FIRST_STEP = "first step"
"""It is timed apart, since it compiles the model and starts the loader's workers."""
CRASHES = ("exception", "hang", "kill")
_NAME = re.compile(r"([0-9]{6,})-[0-9a-f]{32}\.jsonl")
_LARGEST_FILE = 1 << 16
_LARGEST_NUMBER = 1e39
"""It is above any loss in float32, and far enough from infinity that sums stay finite."""
_LARGEST_COUNT, _LARGEST_TIME = 2**53, 1e10
_REQUESTS_AT_ONCE = 16

_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Ending:
    """What the first rank to fail has said."""

    cause: str
    step: int
    activity: str
    ranks: list[int]
    message: str
    elapsed: float
    """The attempt's seconds until then."""
    error: str = ""
    """The class of an exception."""
    is_refusal: bool = False
    """Whether Ballast has raised it on purpose."""
    running_step: int | None = None


@dataclass(frozen=True)
class Attempt:
    """How far one start of the job has come, and where rank 0's time has gone."""

    job: str
    number: int
    began: float
    """When its process was launched, by the clock of the disk or store, which all nodes share."""
    clock_offset: float
    """How far that clock is ahead of rank 0's."""
    world_size: int
    elapsed: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    """By activity. With `waiting`, they fall short of `elapsed` by the time for which the job was suspended."""
    activity: str = "start-up"
    waiting: float = 0.0
    """How long that activity has gone on with no sign of progress."""
    first_step: int | None = None
    """None until training has begun."""
    step: int = 0
    """The steps that are done, and so the number of the one that runs."""
    running_step: int | None = None
    """As loggers count it, if the job was between a step's first fetch and the end of its update."""
    was_signalled: bool = False
    """Whether rank 0 has been asked to stop."""
    is_exact: bool = False
    """Whether a later step would have been written before it began. Otherwise the job may have come further."""
    cause: str = "kill"
    """Why it has ended: "finished", "preemption", "interrupt", "exit", or one of `CRASHES`."""
    follows: str = ""
    """The job of the run before it in the same process, in whichever folder."""
    ranks: list[int] = field(default_factory=list)
    message: str = ""
    error: str = ""
    is_refusal: bool = False
    has_an_incident: bool = False
    """These five come from its `Ending`, whose rank has written an incident too."""
    log_folder: str = ""
    losses: list[float | None] = field(default_factory=list)
    """The mean loss in equal spans of time."""
    losses_begin: float = 0.0
    losses_span: float = 0.0

    def __post_init__(self) -> None:
        times = (self.began, self.elapsed, self.waiting, self.losses_span, *self.seconds.values())
        if not all(-1 < each < _LARGEST_TIME for each in times) or abs(self.clock_offset) > _LARGEST_TIME:
            raise ValueError("A time is out of range.")

    @property
    def has_crashed(self) -> bool:
        return self.cause in CRASHES

    @property
    def crashed_step(self) -> int | None:
        """The step in which it has crashed, if that is known for sure. The fetch of its data is a part of a step."""
        return self.running_step if self.has_crashed and self.is_exact and self.first_step is not None else None

    @property
    def phase(self) -> str:
        """The activity in which it has ended. Of a kill, the part of a step or of a validation is not on record."""
        if self.cause != "kill":
            return self.activity
        return "step" if self.activity in SECTIONS else "validation" if "validation" in self.activity else self.activity

    def ended_by(self, ending: Ending) -> "Attempt":
        """Adds what another rank or thread has found. Rank 0 may have fallen silent long before."""
        silence = max(ending.elapsed - self.elapsed, 0.0)
        said: dict[str, Any] = vars(ending) | {"elapsed": self.elapsed + silence, "waiting": self.waiting + silence}
        if ending.cause == "kill" and self.is_exact:  # A dead rank could not tell where it was.
            said |= {"step": self.step, "activity": self.activity, "running_step": self.running_step}
        return replace(self, **said, is_exact=True, has_an_incident=True)


def file_of(folder: Location, number: int, job: str) -> Location:
    return folder / FOLDER / f"{number:06}-{job}.jsonl"


def ending_of(file: Location) -> Location:
    return file.parent / f"{file.name.removesuffix('.jsonl')}.end.json"


def read_attempts(folder: Location, *, last: int = 0) -> dict[Location, Attempt | None]:
    """Reads all of a folder's attempts, or the `last` ones, from the oldest on. A damaged file gives None."""
    present = entries(folder / FOLDER)
    files = sorted(filter(number_of, present), key=lambda file: (number_of(file), file.name))[-last:]

    def read(file: Location) -> Attempt | None:
        lines = [line for data in _bytes_of(file).split(b"\n")[:2] if (line := _parsed(Attempt, data)) is not None]
        if not lines:
            return None
        rest = {name: value for name, value in vars(lines[-1]).items() if name.startswith(("log_folder", "losses"))}
        attempt = replace(max(reversed(lines), key=lambda line: line.elapsed), **rest)
        ending = _parsed(Ending, _bytes_of(ending_of(file))) if ending_of(file) in present else None
        with suppress(ValueError):
            return attempt if ending is None else attempt.ended_by(ending)
        return attempt

    if isinstance(folder, Path):
        return {file: read(file) for file in files}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return dict(zip(files, pool.map(read, files), strict=True))


def number_of(file: Location) -> int:
    """The attempt's number, which counts from 1, or 0 for any other file."""
    return int(named[1]) if (named := _NAME.fullmatch(file.name)) else 0


def _bytes_of(file: Location) -> bytes:
    with suppress(FileNotFoundError, IsADirectoryError):
        if not isinstance(file, Path):
            return file.read_bytes()[:_LARGEST_FILE]
        with file.open("rb") as opened:
            return opened.read(_LARGEST_FILE)
    return b""


def _parsed(kind: type[_Record], data: bytes) -> _Record | None:
    """Returns None for a line that is torn or damaged. Fields of a later release are left out."""
    with suppress(ValueError, TypeError, RecursionError):
        values, types = json.loads(data), {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
        known = {name: values[name] for name in types if name in values}
        if all(_fits(value, types[name]) for name, value in known.items()):
            return kind(**known)
    return None


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, each) for each in kind.__args__)
    if kind in (int, float):
        return type(value) in (int, kind) and abs(value) < (_LARGEST_COUNT if kind is int else _LARGEST_NUMBER)
    if type(value) is get_origin(kind):
        inner = get_args(kind)[-1]
        if inner == float | None:  # The same, but quick enough for the losses of thousands of attempts.
            return all(each is None or (type(each) is float and abs(each) < _LARGEST_NUMBER) for each in value)
        return all(_fits(each, inner) for each in (value.values() if isinstance(value, dict) else value))
    return type(value) is kind
