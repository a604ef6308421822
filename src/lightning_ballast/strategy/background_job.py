"""A job that all ranks run in threads, beside training. They meet in the store, and never in a collective."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_ballast.errors import BallastError
from lightning_ballast.redaction import redacted
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.store import JsonStore

# The limits count beats and not the clock, since a job that was suspended as a whole has lost no rank.
BEAT_SECONDS = 1.0
SILENT_BEATS = 30
"""After so many, a rank or the store counts as gone."""
MOST_BEATS = 3600
"""A job that takes longer counts as stuck, unless the process group's timeout is longer still."""
_LONGEST_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 2.0


class Ending(NamedTuple):
    """How a job ended. The first rank to say so decides it for all."""

    rank: int
    failure: str | None
    notes: Any


class _CalledOff(Exception):
    """The job has ended, as another rank or thread has decided."""


class BackgroundJob:
    """One rank's thread of a job, with a second that looks after it and after the next rank."""

    def __init__(self, group: Group, store: JsonStore, name: str, notes: Callable[[], Any]) -> None:
        """`name` is the same on all ranks, and new to the store. The `notes` of the deciding rank go to all."""
        self._group, self._store, self._name, self._notes = group, store, name, notes
        self._meetings = itertools.count()
        self._ending: Ending | None = None
        self._ended = threading.Event()

    def start(self, work: Callable[[], None], undo: Callable[[], None]) -> None:
        """Runs `work`. The job has succeeded when rank 0's returns, so that one must have met the others last.

        After a failure rank 0 calls `undo`, if and when all ranks have stopped working.
        """
        worker = threading.Thread(target=self._work, args=(work, undo), name="ballast-job", daemon=True)
        threading.Thread(target=self._look_after, args=(worker,), name="ballast-job-watch", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def wait(self, each_beat: Callable[[], None] = lambda: None) -> Ending:
        """Returns the ending. It does so even if a rank has died, a disk hangs, or the store has stopped."""
        last_answer, silent = None, 0
        while self._ending is None and silent < SILENT_BEATS and not self._ended.wait(BEAT_SECONDS):
            silent = silent + 1 if self._store.last_answer_at == last_answer else 0
            last_answer = self._store.last_answer_at
            each_beat()
        if self._ending is None:
            self._ending = self._without_a_store()
            self._ended.set()
        self._ended.wait(SILENT_BEATS * BEAT_SECONDS)
        return self._ending

    # For the work

    def meet(self) -> None:
        """A barrier. It raises if the job has failed on another rank."""
        key = f"{self._name}/{next(self._meetings)}"
        self._store.count(key, 1)
        self._until(lambda: self._store.count(key) == self._group.size)

    def from_rank_0(self, make: Callable[[], Any]) -> Any:
        """Has rank 0 make a value that JSON can hold, and returns it on all ranks."""
        key = f"{self._name}/{next(self._meetings)}"
        if self._group.rank == 0:
            self._store.post(key, [make()])
        return self._until(lambda: self._store.read(key))[0]

    def _until(self, look: Callable[[], Any]) -> Any:
        pause = 0.001
        while self._decided() is None:
            if found := look():
                return found
            time.sleep(pause := min(2 * pause, _LONGEST_POLL_SECONDS))
        raise _CalledOff

    def _work(self, work: Callable[[], None], undo: Callable[[], None]) -> None:
        rank, stopped = self._group.rank, f"{self._name}/stopped"
        with suppress(RuntimeError):  # The other thread notices a store that has gone.
            try:
                work()
            except BaseException as error:  # If it was called off, another rank has decided already.
                self._decide(rank, _in_words(error))
                self._store.count(stopped, 1)
                if rank == 0 and self._reaches_all(stopped, MOST_BEATS * BEAT_SECONDS):
                    undo()
                return
            self._store.count(stopped, 1)
            if rank == 0:
                self._decide(0, None)
            with suppress(_CalledOff):
                self._until(lambda: False)

    def _look_after(self, worker: threading.Thread) -> None:
        worker.start()
        try:
            self._ending = self._ending or self._watch(worker)
            self._store.count(informed := f"{self._name}/informed", 1)
            if self._group.rank == 0:  # The store may live here, and the others have yet to read the ending.
                self._reaches_all(informed, _FAREWELL_SECONDS)
        except RuntimeError:
            self._ending = self._ending or self._without_a_store()
        worker.join(SILENT_BEATS * BEAT_SECONDS)
        self._ended.set()

    def _watch(self, worker: threading.Thread) -> Ending:
        group, store = self._group, self._store
        neighbour, last_count, silent = (group.rank + 1) % group.size, None, 0
        beats, most = 0, max(MOST_BEATS, store.timeout / BEAT_SECONDS)
        while (ending := self._decided()) is None:
            store.count(f"beats/{group.rank}", 1)
            count = store.count(f"beats/{neighbour}")
            beats, silent, last_count = beats + 1, silent + 1 if count == last_count else 0, count
            if silent >= SILENT_BEATS:
                self._decide(neighbour, f"It has given no sign of life for {silent * BEAT_SECONDS:.0f} seconds.")
            elif beats > most:
                self._decide(group.rank, f"It has not finished in {most * BEAT_SECONDS:.0f} seconds.")
            elif worker.is_alive():
                worker.join(BEAT_SECONDS)
            else:
                self._decide(group.rank, "It has lost its connection to the other ranks.")
        return ending

    def _reaches_all(self, counter: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_full := self._store.count(counter) == self._group.size) and time.monotonic() < deadline:
            time.sleep(_LONGEST_POLL_SECONDS / 10)
        return is_full

    def _decided(self) -> Ending | None:
        return None if (ending := self._store.read(f"{self._name}/ending")) is None else Ending(*ending)

    def _decide(self, rank: int, failure: str | None) -> None:
        if self._decided() is None:
            self._store.replace(f"{self._name}/ending", None, [rank, failure, self._notes()])

    def _without_a_store(self) -> Ending:
        return Ending(0, "The process group's store, through which the ranks meet, does not answer.", self._notes())


def _in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, BallastError) else redacted(f"{type(error).__name__}: {error}")
