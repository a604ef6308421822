"""A small file that a live job keeps rewriting. It tells a second job in a folder from the restart of a dead one."""

import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from lightning_ballast.core import processes
from lightning_ballast.errors import ConfigurationError, StorageError
from lightning_ballast.locations import Location, exists

FILE = "ballast_heartbeat.json"
SECONDS_ON_A_DISK, SECONDS_IN_A_STORE = 1.0, 3.0
"""Between two beats. A bucket charges for each, and may allow only one a second."""
_MISSED_BEATS = 5
"""A job that misses this many in a row is taken for dead."""
_ROUNDS_TO_END = 60
"""How many times as long a job may take that says it is ending."""
_ROUNDS_TO_SHOW = 13
"""And a new file to show on another node. NFS remembers for up to a minute that there was none."""
_A_DAY = 86_400
"""No two clocks differ by that much, even if one has the wrong time zone."""
_SIZE = 1024


@dataclass(frozen=True)
class Beat:
    """What the file says."""

    job: str
    host: str
    pid: int
    time: float
    """By the job's own clock, which may differ from another node's."""
    is_ending: bool = False
    """Whether the job only finishes its last write, so that a restart should wait for it."""
    has_ended: bool = False
    """False in the last beat of a job that was killed."""
    namespace: str = ""
    """Where `pid` means this job's process."""

    @classmethod
    def of(cls, data: bytes) -> "Beat | None":
        """Parses a file. The answer is None for one that is torn or damaged."""
        with suppress(ValueError, TypeError, RecursionError):
            beat = cls(**json.loads(data))
            if all(type(getattr(beat, field.name)) is field.type for field in fields(cls)):
                return beat
        return None

    @property
    def is_over(self) -> bool:
        """Whether the job has ended, or is known to be dead. That shows at once only on its own machine."""
        return self.has_ended or processes.is_gone(self.pid, self.namespace)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host!r}"


class Heartbeat:
    """One job's hold on a folder. It belongs to one process, and needs no other rank.

    Each beat first reads the file. So of two jobs that start in the same moment just one stays, and a job that wakes
    from a suspension finds out that its restart has taken over.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._file = folder, folder / FILE
        self._period = SECONDS_ON_A_DISK if isinstance(folder, Path) else SECONDS_IN_A_STORE
        namespace = processes.pid_namespace()
        self._own = Beat(uuid.uuid4().hex, socket.gethostname(), os.getpid(), time.time(), namespace=namespace)
        self.job = self._own.job
        self.is_ending: Callable[[], bool] = lambda: False
        self.with_each_beat: Callable[[], None] = lambda: None
        """It runs in the beat's thread, and before the beat. So its last write is there when a restart goes on."""
        self.previous: Beat | None = None
        """The last beat of the job that had the folder before."""
        self.taken_by: Beat | None = None
        """That of another job which has taken the folder since."""

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Takes the folder, and keeps it inside the block. After a kill on another node, that takes some seconds.

        Raises:
            ConfigurationError: Another job's heartbeat there moves.
        """
        self.previous = self._outwait_the_last_job()
        try:
            self._write(has_ended=False)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot write {self._file}: {error.strerror}. Give another folder.") from None
        stop = threading.Event()
        thread = threading.Thread(target=self._beat_until, args=(stop,), name="ballast-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_MISSED_BEATS * self._period)  # A store that hangs must not keep the job from ending.

    def check(self) -> None:
        """Refuses to go on in a folder that another job has taken."""
        self._look()
        if self.taken_by is not None:
            raise self._refusal(self.taken_by)

    def shows(self, job: str) -> bool:
        """Whether this process sees that job's beat. It waits for a file system that lags."""
        reads = (data for _ in range(_ROUNDS_TO_SHOW) for data in self._watch())
        return any((beat := Beat.of(data)) is not None and beat.job == job for data in reads)

    def is_alive(self, job: str) -> bool:
        """Whether that job's beat moves. It only reads, for as long as a live job may be silent."""
        seen = set()
        for beat in filter(None, map(Beat.of, self._watch() if exists(self._file) else ())):
            seen.add(beat)
            if beat.job != job or beat.is_over or time.time() - beat.time > _A_DAY:
                return False
            if len(seen) > 1:
                return True
        return False

    def _outwait_the_last_job(self) -> Beat | None:
        """Waits until the file stands still. A job whose peers have been killed gets one round in which to die."""
        if not exists(self._file):
            return None
        for rounds in itertools.count():
            seen = set()
            for data in self._watch():
                if (beat := Beat.of(data)) is not None:
                    seen.add(beat)
                    if beat.is_over:
                        return beat
                    if len(seen) > 1 and rounds >= (_ROUNDS_TO_END if beat.is_ending else 1):
                        raise self._refusal(beat)
            if len(seen) <= 1:
                break
        return next(iter(seen), None)

    def _watch(self) -> Iterator[bytes]:
        """The file's contents, again and again, for as long as a live job may be silent."""
        for _ in range(4 * _MISSED_BEATS):
            yield self._read()
            time.sleep(self._period / 4)
        yield self._read()

    def _beat_until(self, stop: threading.Event) -> None:
        has_ended = False
        while not has_ended:
            has_ended = stop.wait(self._period)
            self._look()
            if self.taken_by is not None:
                return
            self.with_each_beat()
            with suppress(OSError):  # The store may be back for the next beat.
                self._write(has_ended=has_ended)

    def _look(self) -> None:
        with suppress(OSError):  # A cache may still show the last beat of the job before.
            if (beat := Beat.of(self._read())) is not None and beat != self.previous and beat.job != self.job:
                self.taken_by = beat

    def _read(self) -> bytes:
        with suppress(FileNotFoundError):
            if not isinstance(self._file, Path):
                return self._file.read_bytes(0, _SIZE)
            with self._file.open("rb") as file:
                return file.read(_SIZE)
        return b""

    def _write(self, *, has_ended: bool) -> None:
        beat = replace(self._own, time=time.time(), is_ending=self.is_ending(), has_ended=has_ended)
        data = json.dumps(asdict(beat)).encode().ljust(_SIZE)
        if not isinstance(self._file, Path):
            self._file.write_bytes(data)
            return
        # In place, it needs no room on a full disk, and NFS shows it to the next who opens the file.
        self._file.touch()
        with self._file.open("rb+") as file:
            file.write(data)

    def _refusal(self, other: Beat) -> ConfigurationError:
        return ConfigurationError(
            f"Another job is using {self._folder}: {other}. End that job, or give this one a folder of its own."
        )
