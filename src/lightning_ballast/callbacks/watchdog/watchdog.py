"""Ends a run that hangs, and says which rank is stuck and where."""

import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.watchdog.diagnosis import FINISHED, Finding, Note, Polls, Report, diagnose
from lightning_ballast.callbacks.watchdog.timeouts import HardTimeout, Heartbeat
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Batch, Phases, Run
from lightning_ballast.core.incidents import write_incident
from lightning_ballast.strategy import collective_log
from lightning_ballast.strategy.store import JsonStore, store_lives_in_rank_0

_COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
_DEBUGGER_FILES = ("/pdb.py",)
_SECONDS_TO_WRITE = 30
"""A disk that hangs may be the cause of it all, and must not keep the rank alive."""
_SECONDS_TO_EXIT = 10


class Watchdog(SavedCallback):
    """When no rank makes progress in training, it writes a "hang" incident, and ends every rank with the exit code 76.

    The incident names the ranks that the others wait for, and has each rank's stack. Restarting is the launcher's job.
    The time for which the job is suspended does not count.

    Args:
        timeout: The seconds that any stretch of the run may take, such as a forward, a save or the start-up. With
            None, each kind of stretch may take five times as long as it ever has.
        floor: The shortest limit that is learned, in seconds. It holds for steps and validation batches. Saves and the
            ends of validations and epochs get twice as long. Whatever runs for the first time gets six times as long,
            and so does your own code between two steps of a `Loop`.
    """

    EXIT_CODE = 76
    checkpoint_key = "ballast.Watchdog"

    def __init__(self, timeout: float | None = None, *, floor: float = 300) -> None:
        self.timeout = None if timeout is None else arguments.number("timeout", timeout, above=0, at_most=1e7)
        self.floor = arguments.number("floor", floor, above=0, at_most=1e7)
        self._longest: dict[str, float] = {}

    def paused(self) -> AbstractContextManager[None]:
        """Inside this block there is no limit, also for the ranks that wait for this one. One rank may enter alone."""
        monitor = self._run and self._run.prepared.get(self)
        return monitor.paused() if monitor else nullcontext()

    @override
    def prepare(self, run: Run) -> "_Monitor | None":
        if not run.host.trains:
            return None
        heartbeat = Heartbeat(self.timeout, self.floor, self._longest, run.clock.now)
        monitor = _Monitor(run, heartbeat, self.EXIT_CODE)
        run.cleanup.callback(lambda: monitor.close(run.error))
        run.host.activity.subscribers.append(monitor.beat)
        return monitor

    @override
    def start(self, run: Run) -> "_Monitor | None":
        return run.prepared[self]

    @override
    def _save(self) -> dict[str, Any]:
        return {"longest": dict(self._longest)}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, longest=dict)
        check_fields(state["longest"], self.state_key, **dict.fromkeys(state["longest"], float))
        self._longest.update({key: max(value, self._longest.get(key, 0)) for key, value in state["longest"].items()})


class _Monitor(Phases):
    """The two threads that watch one rank.

    One talks to the store. The other never does, since a store can hang too.
    """

    def __init__(self, run: Run, heartbeat: Heartbeat, exit_code: int) -> None:
        """Make it on all ranks, in the thread that trains."""
        host, clock = run.host, run.clock
        self._run, self._host, self._group, self.heartbeat, self._now = run, host, host.group, heartbeat, clock.now
        rank, size = self._group.rank, self._group.size
        name, self._folder = self._group.gather_objects((uuid.uuid4().hex, host.log_folder) if rank == 0 else None)[0]
        self._store = JsonStore.of(self._group, f"watchdog/{name}", clock.now)
        self._polls = Polls(self._store, rank, size, self._report, clock.now)
        is_shared = size > 1 and "://" not in self._folder
        self._hard_timeout = HardTimeout(clock, Path(self._folder, "ballast_stacks") if is_shared else None, rank)
        self._tick = min(1.0, heartbeat.shortest_limit / 5)
        self._answer_seconds = 3 + size / 256
        self._watched_thread = threading.get_ident()
        self._error: BaseException | None = None
        self._is_ending, self._is_noting = threading.Lock(), threading.Lock()
        self._noted_end, self._has_left = 0.0, False
        self._pid, self._exit_code = os.getpid(), exit_code
        self._stop, self._has_reported = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=job, name=f"ballast-watchdog{job.__name__}", daemon=True)
            for job in (self._keep_time, self._talk)
        ]
        self._set_hard_timeout()
        for thread in self._threads:
            thread.start()

    def beat(self, activity: str) -> None:
        if self.heartbeat.beat(activity):
            self._follow_the_limit()

    @override
    def end_batch(self, batch: Batch) -> None:
        self.heartbeat.is_starting = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        if os.getpid() != self._pid:  # A forked loader worker has no threads, and would wait for the timer's for good.
            yield
            return
        heartbeat = self.heartbeat
        heartbeat.pauses += 1
        self._follow_the_limit()
        try:
            yield
        finally:
            heartbeat.beat(heartbeat.activity)
            heartbeat.pauses -= 1
            self._follow_the_limit()

    def close(self, error: BaseException | None) -> None:
        """Stops the threads.

        A collective that fails is how a rank learns of a dead peer, so that is looked into before it is raised.
        """
        if self._group.size > 1 and collective_log.is_from_a_collective(error):
            self._error = error
            self._has_reported.wait(5 * self._answer_seconds)
        else:
            with self._is_noting:
                self._has_left = True
                self._leave_note(FINISHED if error is None else f"has left with {error!r}")
        self._stop.set()
        for thread in self._threads:
            thread.join(self._answer_seconds)
        self._hard_timeout.close()

    @property
    def _is_in_trouble(self) -> bool:
        return self._error is not None or self.heartbeat.seconds_left(self.heartbeat.limit) < 0

    @property
    def _store_answers(self) -> bool:
        return self._now() - self._store.last_answer_at < 2 * self._answer_seconds

    def _keep_time(self) -> None:
        while not self._stop.wait(self._tick) and not self._is_ending.locked():
            self._set_hard_timeout()
            if self.heartbeat.seconds > self.heartbeat.limit / 2:
                if _is_running(_COMPILER_FILES):
                    self.heartbeat.note_compiling()
                if _is_running(_DEBUGGER_FILES, function="interaction"):
                    self.heartbeat.start_anew()
            if self._is_in_trouble and not self._store_answers:
                self._end_without_the_store()

    def _talk(self) -> None:
        polls = self._polls
        while not self._stop.wait(self._tick) and not self._is_ending.locked():
            with suppress(RuntimeError):  # The store has gone, which the other thread notices.
                polls.answer()
                self._note_the_limits_end()
                if polls.has_ended:
                    self._end()
                elif self._is_in_trouble and self._may_ask_again() and polls.open():
                    self._judge(*polls.collect(self._answer_seconds))

    def _may_ask_again(self) -> bool:
        """Whether the last poll has had time to end."""
        return self._now() - self._polls.answered_at > 2 * self._answer_seconds

    def _judge(self, reports: dict[int, Report], silent: dict[int, Note]) -> None:
        dumps = {rank: stack for rank in silent if (stack := self._hard_timeout.stack_of(rank))}
        if self._is_in_trouble and reports and (finding := diagnose(reports, silent, set(dumps))) is not None:
            self._end(finding, {rank: report.stack for rank, report in reports.items()} | dumps)

    def _end_without_the_store(self) -> None:
        """Ends this rank when the store does not answer.

        No rank can be chosen to write the incident now, so the last one does. It is furthest from rank 0.
        """
        rank, step = self._group.rank, self._host.step
        if rank < self._group.size - 1:
            self._end()
            return
        ranks = [0] if store_lives_in_rank_0() else []
        who = "Rank 0, which holds the store," if ranks else "The launcher's store"
        dumps = {0: stack} if (stack := self._hard_timeout.stack_of(0)) else {}
        what = "is stuck in code that holds the GIL" if dumps else "is dead, stopped or cut off"
        finding = Finding("holds_gil" if dumps else "dead", ranks, step, None, f"{who} {what}.")
        self._end(finding, {rank: self._report().stack} | dumps)

    def _end(self, finding: Finding | None = None, stacks: dict[int, str] | None = None) -> None:
        if not self._is_ending.acquire(blocking=False):
            return
        raises_by_itself = self._error is not None  # A later error is only that of a peer that has left first.
        store_answers = self._store_answers
        self._hard_timeout.set(lambda: _SECONDS_TO_WRITE + _SECONDS_TO_EXIT)
        if finding is not None and stacks is not None:
            message = f"Step {finding.step}: the run hangs. {finding.message}"
            _attempt(_SECONDS_TO_WRITE, *(partial(job, message, finding, stacks) for job in (_log, self._write)))
            if store_answers:
                with suppress(RuntimeError):
                    self._polls.end()
        time.sleep(2 * self._tick)  # The store may live in this process, and all ranks are to hear of the end.
        if raises_by_itself:
            self._has_reported.set()
            return
        _attempt(_SECONDS_TO_EXIT / 4, self._hard_timeout.remove_file)
        os._exit(self._exit_code)

    def _write(self, message: str, finding: Finding, stacks: dict[int, str]) -> None:
        cause = "kill" if finding.cause == "dead" else "hang"
        self._run.note_the_end(cause, finding.step, finding.phase or self.heartbeat.activity, finding.ranks, message)
        try:
            write_incident(
                self._folder,
                "hang",
                message,
                step=finding.step,
                count=1,
                cause=finding.cause,
                ranks=finding.ranks,
                phase=finding.phase,
                waiting=sorted(stacks.keys() - finding.ranks),
                stacks=dict(sorted(stacks.items())),
                run_start=self._host.run_start,
            )
        except Exception as error:  # Each store has errors of its own.
            log.error_on_this_rank(f"The incident of this hang is lost. {error}")

    def _report(self) -> Report:
        heartbeat, error = self.heartbeat, self._error
        if error is None:
            frames = traceback.extract_stack(sys._current_frames()[self._watched_thread])
        else:
            frames = traceback.extract_tb(error.__traceback__)
        return Report(
            self._host.step,
            heartbeat.activity,
            heartbeat.seconds,
            self._is_in_trouble,
            "".join(frames.format()),
            is_in_a_collective=frames[-1].filename.endswith("distributed_c10d.py"),
            has_lost_a_peer=error is not None,
            counts=collective_log.counts() if self._group.size > 1 else {},
            recent=collective_log.recent() if self._group.size > 1 else {},
        )

    def _follow_the_limit(self) -> None:
        """Applies a new limit. The main thread does this itself, since what it does next may hold the GIL."""
        if not self._stop.is_set():  # A pause may outlast the run.
            self._set_hard_timeout()
            self._note_the_limits_end()

    def _note_the_limits_end(self) -> None:
        """Tells the other ranks until when this one is within its limit.

        A rank that holds the GIL cannot answer, and must not pass for dead. The slack keeps these notes rare.
        """
        heartbeat = self.heartbeat
        with self._is_noting:
            end, slack = time.time() + heartbeat.seconds_left(heartbeat.outer_limit), heartbeat.shortest_limit / 10
            if self._store_answers and not (self._has_left or end <= self._noted_end <= end + 2 * slack):
                self._noted_end = end + slack
                self._leave_note(self._noted_end)

    def _set_hard_timeout(self) -> None:
        if not self._is_ending.locked():
            self._hard_timeout.set(lambda: self.heartbeat.outer_limit + 2 * self._tick)

    def _leave_note(self, note: Note) -> None:
        if self._store_answers:  # Otherwise the request might hang.
            with suppress(RuntimeError):
                self._polls.leave_note(note)


def _log(message: str, finding: Finding, stacks: dict[int, str]) -> None:
    shown = next((rank for rank in finding.ranks if rank in stacks), None)
    log.error_on_this_rank(message + ("" if shown is None else f" The stack of rank {shown}:\n{stacks[shown]}"))


def _attempt(seconds: float, *jobs: Callable[[], None]) -> None:
    """Runs each job in a thread, so one that fails or hangs holds up neither the others nor the end of the rank."""
    threads = [threading.Thread(target=job, name="ballast-watchdog-record", daemon=True) for job in jobs]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _is_running(files: tuple[str, ...], function: str | None = None) -> bool:
    """Whether any thread is in one of these files. A backward may be compiled in a thread of its own."""
    codes = (frame.f_code for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(Path(code.co_filename).as_posix().endswith(files) and function in (None, code.co_name) for code in codes)
