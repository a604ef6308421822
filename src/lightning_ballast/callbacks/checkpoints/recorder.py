"""Keeps the record of one attempt, and tells of how the one before has ended."""

import json
import os
import signal
import threading
import time
import traceback
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from io import FileIO
from pathlib import Path
from typing import Any

from lightning_ballast import log
from lightning_ballast.callbacks.checkpoints.timesheet import LossCurve, Timesheet
from lightning_ballast.classes import is_a
from lightning_ballast.core import Batch, Run, attempts, processes
from lightning_ballast.core.activity import ACTIVITIES
from lightning_ballast.core.attempts import Attempt, Ending
from lightning_ballast.core.heartbeat import Heartbeat
from lightning_ballast.core.incidents import keeping_records, write_incident
from lightning_ballast.core.stopping import Stopping
from lightning_ballast.errors import BallastError, Preempted
from lightning_ballast.locations import Location, exists, locate, modified
from lightning_ballast.redaction import redacted, without_any_secret
from lightning_ballast.strategy import collective_log

_REMEMBERED = 20
_SMALLEST_OFFSET = 2.0
"""A store gives its times in whole seconds, so a smaller difference between the clocks cannot be told."""
_SHARE_FOR_STEPS, _ALLOWANCE = 0.005, 0.1
"""The writes at each step may take this share of the time, and this many seconds more. Then they thin out."""
_STEPS_AFTER_A_KILL = 50
"""A store is too slow for a write at each step. It gets one only near a kill, to tell whether that step kills again."""
_LONGEST_MESSAGE, _LONGEST_PATH = 1000, 4096
_SECONDS_FOR_LAST_WORDS = 10
_WORK = ("data", "forward", "backward", "optimizer")
_last_job = {"pid": 0, "job": ""}
"""The last run of this process, to which its start-up belongs."""


class Recorder:
    """One rank's part in the record. Rank 0 writes the `Attempt`, and the first rank that fails writes the `Ending`.

    No failure to read or write it ends the run.
    """

    def __init__(self, run: Run, folder: Location, heartbeat: Heartbeat) -> None:
        self._run, self._host, self._folder, self._heartbeat = run, run.host, folder, heartbeat
        self._follows = _last_job["job"] if _last_job["pid"] == os.getpid() else ""
        start_up = 0.0 if self._follows else processes.seconds_since_the_launch()
        self._launched_at, self._now = time.monotonic() - start_up, run.clock.now
        self._timesheet, self._curve = Timesheet(run.host, self._now, start_up), LossCurve()
        self._file: Location | None = None
        """None until the attempt has begun."""
        self._opened: FileIO | None = None
        self._longest_beat, self._seconds_of_writes = 0, 0.0
        self._watched_steps = range(0)
        self._writing = threading.Lock()
        self._is_exact = False
        self._end: dict[str, Any] = {}

    def begin(self) -> None:
        """Begins the attempt, once the folder is this job's. Call it on all ranks."""
        host, run, is_rank_0 = self._host, self._run, self._host.group.rank == 0
        found = {}
        with self._tolerating():
            found = attempts.read_attempts(self._folder, last=_REMEMBERED) if is_rank_0 else {}
        number = max(map(attempts.number_of, found), default=0) + 1
        log_folder = str(locate(host.log_folder).absolute()) if is_rank_0 else ""
        own = self._heartbeat.job, number, log_folder, list(filter(None, found.values())), self._elapsed()
        shared = host.group.gather_objects(own if is_rank_0 else None)[0]
        self._job, number, self._log_folder, run.earlier_attempts, elapsed = shared
        _last_job.update(pid=os.getpid(), job=self._job)
        self._launched_at = self._launched_at if is_rank_0 else time.monotonic() - elapsed
        self._fixed: dict[str, Any] = {"job": self._job, "number": number, "world_size": host.group.size}
        self._fixed |= {"follows": self._follows, "began": time.time() - self._elapsed(), "clock_offset": 0.0}
        self._file = file = attempts.file_of(self._folder, number, self._job)
        host.run_start = {"job": self._job}
        host.activity.subscribers.append(self._timesheet.switch)
        run.note_the_end = self._note_the_end
        if not is_rank_0:
            return
        if run.earlier_attempts and (last := run.earlier_attempts[-1]).number == number - 1 and last.cause == "kill":
            self._watched_steps = range(last.step, last.step + _STEPS_AFTER_A_KILL)
            self._tell_of_the_kill(last)
        with self._tolerating():
            self._open(file)
        self._heartbeat.with_each_beat, self._timesheet.on_moving = self._write_a_beat, self._write_a_step
        run.use(Stopping).on_a_signal = self._note_a_signal

    def start(self) -> None:
        self._timesheet.first_step, self._host.run_start["job"] = self._host.step, self._job
        self._timesheet.switch(self._host.activity.current)
        self._timesheet.on_moving()

    def note_the_loss(self, batch: Batch) -> None:
        """Keeps only a loss that some judge has read anyway, since a read would make the host wait for the device."""
        if batch.applied and self._run.steps.is_judged and (loss := batch.applied[0].readings.loss) is not None:
            self._curve.add(self._elapsed(), loss)

    def note_an_error(self) -> None:
        """Notes why the run has failed, if it has. It comes before the wait for a save, and needs no other rank."""
        if self._file is None or (error := self._run.error) is None:
            return
        stretch, seconds = self._timesheet.cut_short_by(error)
        cause = _cause_of(error)
        self._end = {"cause": cause, "activity": stretch.activity, "step": stretch.step, "waiting": seconds}
        self._end["running_step"] = stretch.running_step
        self._timesheet.on_moving = lambda: None
        self._timesheet.switch("training end")
        if cause == "exception":  # A disk that hangs must not hold the error back.
            thread = threading.Thread(target=self._tell_of_the_error, args=(error,), name="ballast-record", daemon=True)
            thread.start()
            thread.join(_SECONDS_FOR_LAST_WORDS)

    def close(self) -> None:
        """Ends the attempt. The heartbeat's last beat then writes that."""
        self._end = self._end or {"cause": "finished"}
        self._timesheet.on_moving = lambda: None
        if self._opened is not None:
            with suppress(OSError):
                self._opened.close()

    def _note_a_signal(self) -> None:
        """A kill that follows is part of the preemption. The handler must not wait, so a store gets it with a beat."""
        self._fixed["was_signalled"] = True
        if self._opened is not None:
            self._timesheet.on_moving()

    def _elapsed(self) -> float:
        return time.monotonic() - self._launched_at

    def _tolerating(self) -> AbstractContextManager[None]:
        return keeping_records(self._host, "`ballast report` will lack a part of its time.")

    def _line(self, **more: Any) -> bytes:
        sheet, elapsed = self._timesheet, self._elapsed()  # First, so that of two lines the later has the later step.
        seconds = {account: round(each, 3) for account, each in sheet.seconds.copy().items()}
        stretch = sheet.stretch
        state = {"seconds": seconds, "activity": stretch.activity, "step": stretch.step, "is_exact": self._is_exact}
        state |= {"first_step": sheet.first_step, "waiting": self._now() - stretch.began, "elapsed": elapsed}
        state["running_step"] = stretch.running_step
        if "waiting" in self._end:
            seconds[stretch.account] = seconds.get(stretch.account, 0.0) + self._now() - stretch.began
        return json.dumps(self._fixed | state | self._end | more, separators=(",", ":")).encode()

    def _open(self, file: Location) -> None:
        """Writes the first beat, and learns from the file's time how this node's clock differs from the others'."""
        before = time.time()
        self._write_a_beat()
        stored, after = modified(file) if exists(file) else 0.0, time.time()
        if stored and not before - _SMALLEST_OFFSET < stored < after + _SMALLEST_OFFSET:
            self._fixed |= {"clock_offset": stored - after, "began": stored - self._elapsed()}
        if stored and isinstance(file, Path):
            self._opened = file.open("rb+", buffering=0)

    def _write_a_beat(self) -> None:
        file = self._file
        assert file is not None
        with self._tolerating(), self._writing:
            line = self._line(log_folder=redacted(self._log_folder)[:_LONGEST_PATH], **self._curve.fields())
            if not isinstance(file, Path):
                file.write_bytes(line + b"\n")
                return
            # In place and no shorter than before, it leaves nothing of an earlier line.
            self._longest_beat = max(self._longest_beat, len(line))
            file.parent.mkdir(exist_ok=True)
            with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o666), "rb+") as opened:
                if opened.seek(0, os.SEEK_END) < attempts.FIRST_LINE_SIZE:
                    opened.seek(0)
                    opened.write(_as_a_first_line(b""))
                opened.seek(attempts.FIRST_LINE_SIZE)
                opened.write(line.ljust(self._longest_beat) + b"\n")

    def _write_a_step(self) -> None:
        """On a disk this only reaches the system's cache, which is quick, and outlives a killed process."""
        was_exact, step = self._is_exact, self._timesheet.stretch.step
        if self._opened is None:
            self._is_exact = step in self._watched_steps
        else:
            self._is_exact = self._seconds_of_writes < _ALLOWANCE + _SHARE_FOR_STEPS * self._elapsed()
        if not (self._is_exact or was_exact):
            return
        if self._opened is None:
            self._write_a_beat()
            return
        line, began = _as_a_first_line(self._line()), time.perf_counter()
        try:
            self._opened.seek(0)
            self._opened.write(line)
            self._opened.seek(0)  # A signal's handler may have come between another call's seek and its write.
        except OSError:  # A beat will meet the same fault, and warn of it.
            self._is_exact = False
        self._seconds_of_writes += time.perf_counter() - began

    def _note_the_end(self, cause: str, step: int, activity: str, ranks: list[int], message: str, **more: Any) -> bool:
        """Writes the attempt's `Ending`, and tells whether no other rank has done so before."""
        assert self._file is not None
        own = self._timesheet.stretch  # A rank that is stuck elsewhere may be in the hooks after a step.
        more.setdefault("running_step", own.running_step if own.step == step and activity in _WORK else None)
        ending = Ending(cause, step, activity, ranks, self._fit_to_keep(message), self._elapsed(), **more)
        file, data = attempts.ending_of(self._file), json.dumps(asdict(ending)).encode()
        with self._tolerating():
            if isinstance(file, Path):
                with suppress(FileExistsError), file.open("xb") as opened:
                    return bool(opened.write(data))
                return False
            if not file.exists():
                file.write_bytes(data)  # Of ranks that write at once, the last one finds its own words.
            return file.read_bytes() == data
        return True

    def _tell_of_the_error(self, error: BaseException) -> None:
        rank, step, activity = self._host.group.rank, self._end["step"], self._end["activity"]
        name, is_refusal = type(error).__name__, isinstance(error, BallastError)
        words = self._fit_to_keep("".join(traceback.format_exception_only(error)).strip())
        more = {"error": name, "is_refusal": is_refusal, "running_step": self._end["running_step"]}
        if not self._note_the_end("exception", step, activity, [rank], words, **more):
            return
        places = traceback.walk_tb(error.__traceback__)
        stack = [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in places]
        message = f"Step {step}: rank {rank} has raised in {ACTIVITIES[activity]}. {words}"
        details = {"ranks": [rank], "error": name, "phase": activity, "stack": stack[-20:]}
        self._write_incident("exception", message, step=step, **details, run_start=self._host.run_start)

    def _tell_of_the_kill(self, last: Attempt) -> None:
        if not last.has_an_incident:
            log.warning(message := f"The job's last start {killed_where(last)}.")
            self._write_incident("crash", message, step=last.step, phase=last.phase, run_start={"job": last.job})

    def _write_incident(self, kind: str, message: str, **details: Any) -> None:
        with keeping_records(self._host, "Incidents reach only the log until that works again."):
            write_incident(self._log_folder, kind, message, count=1, **details)

    def _fit_to_keep(self, text: str) -> str:
        """Cuts it only after its secrets are hidden, since half of one would not be known."""
        shown = without_any_secret(text[: 10 * _LONGEST_MESSAGE], str(self._folder), self._log_folder)
        return shown if len(shown) <= _LONGEST_MESSAGE else f"{shown[: _LONGEST_MESSAGE - 3]}..."


def killed_where(attempt: Attempt) -> str:
    if attempt.first_step is None:
        return "was killed before it began to train"
    return f"was killed at step {attempt.step}{'' if attempt.is_exact else ' or soon after'}"


def _as_a_first_line(line: bytes) -> bytes:
    return line[: attempts.FIRST_LINE_SIZE - 1].ljust(attempts.FIRST_LINE_SIZE - 1) + b"\n"


def _cause_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupt"
    if isinstance(error, SystemExit):
        is_asked_for = isinstance(error, Preempted) or is_a(error, "SIGTERMException")
        return "preemption" if is_asked_for or error.code == 128 + signal.SIGTERM else "exit"
    return "kill" if collective_log.is_from_a_lost_peer(error) else "exception"
