"""Saves and stops when the job is about to be ended."""

import math
import signal
import threading
import time
import typing
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.callbacks.preemption import handlers
from lightning_ballast.callbacks.preemption.deadline import Deadline
from lightning_ballast.callbacks.preemption.handlers import EarlierHandlers
from lightning_ballast.callbacks.preemption.workers import shielding_loader_workers
from lightning_ballast.core import Batches, Run, slurm
from lightning_ballast.core.clock import running_clock
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import Preempted, StorageError, UnsupportedError
from lightning_ballast.loops.lightning import LightningHooks, TrainerHost
from lightning_ballast.loops.lightning.safe_points import Requests
from lightning_ballast.loops.lightning.saves import saving_inside, unused_path

_TIME_LIMIT = "The time limit"


class Preemption(LightningHooks):
    """On a signal to any rank, or when time is running out, all ranks save one checkpoint and exit.

    That happens at the next step boundary or validation batch. The checkpoint has a new name, and the exit code is 75.
    With `ExactResume`, the continued run equals the uninterrupted one.

    Args:
        dirpath: The folder or URL for the checkpoint. Resume with `ckpt_path=lb.latest_checkpoint(dirpath)`.
        time_limit: The seconds, from the making of this callback, by which the run must have saved and stopped. Under
            SLURM, the job's end time counts too.
        requeue: Whether a SLURM job that was not cancelled puts itself back in the queue. With None it does, unless
            the Trainer has `SLURMEnvironment(auto_requeue=False)`.
        signals: The signals to stop on, by name or number. With None they are SIGTERM, SIGUSR1, SIGUSR2 and the
            `requeue_signal` of a `SLURMEnvironment`. A handler that one of them had before `fit` runs after the save.

    Raises:
        Preempted: On all ranks, once the checkpoint is whole. It is a `SystemExit`.
        StorageError: At the start, if `dirpath` cannot be made.
        UnsupportedError: At the start, if `fit` runs outside the main thread and `signals` is not empty.
    """

    EXIT_CODE = 75
    """It is EX_TEMPFAIL of sysexits.h, which asks for another try."""
    needs = (Batches,)

    def __init__(
        self,
        dirpath: str | Path,
        *,
        time_limit: float | timedelta | None = None,
        requeue: bool | None = None,
        signals: int | str | Sequence[int | str] | None = None,
    ) -> None:
        self.dirpath = arguments.location("dirpath", dirpath)
        seconds = time_limit.total_seconds() if isinstance(time_limit, timedelta) else time_limit
        self.time_limit = None if seconds is None else arguments.number("time_limit", seconds, above=0)
        self.requeue = None if requeue is None else arguments.flag("requeue", requeue)
        self.signals = None if signals is None else handlers.checked_names(signals)
        self._made_at = time.time()

    @override
    def prepare(self, run: Run) -> Deadline | None:
        host = typing.cast(TrainerHost, run.host)
        if not host.trains:
            return None
        signals = handlers.default_names(host.safe_points) if self.signals is None else self.signals
        with host.group.failing_together():
            earlier = self._catch(signals, run, host)
            self._make_folder()
        host.safe_points.respond = partial(self._respond, host, {*signals, _TIME_LIMIT}, earlier)
        return self._watch_the_time(run, host)

    @override
    def start(self, run: Run) -> None:
        if (deadline := run.prepared[self]) is not None:
            deadline.guess_saving_time(sum(shard.layout.numel for shard in run.adapter.weights.values()))

    @override
    def _pickled_state(self) -> dict[str, typing.Any]:
        return {"made_at": self._made_at}  # Under `ddp_spawn`, the time limit counts from the parent's start.

    @override
    def _restore(self, state: dict[str, typing.Any]) -> None:
        self._made_at = state["made_at"]

    def _catch(self, signals: Sequence[str], run: Run, host: TrainerHost) -> EarlierHandlers:
        earlier = EarlierHandlers()
        if signals and threading.current_thread() is not threading.main_thread():
            raise UnsupportedError(
                "`fit` runs outside the main thread, where Preemption would never hear of a signal. Call `fit` from "
                "the main thread, or pass `signals=[]` to stop only at a time limit."
            )
        if self.signals is None:
            signals = list(handlers.unclaimed(signals, host.safe_points))
        run.cleanup.enter_context(earlier.put_off(signals, host.safe_points, run))
        run.cleanup.enter_context(shielding_loader_workers(frozenset(signal.Signals[name] for name in signals)))
        return earlier

    def _watch_the_time(self, run: Run, host: TrainerHost) -> Deadline | None:
        own_end = math.inf if self.time_limit is None else self._made_at + self.time_limit
        jobs_end = slurm.EndTime() if host.group.rank == 0 and slurm.is_in_a_job() else None
        if jobs_end is not None:
            run.cleanup.enter_context(jobs_end.kept_current())
        elif self.time_limit is None:
            return None

        def ends_before(moment: float) -> bool:
            return own_end <= moment or (jobs_end is not None and jobs_end.comes_before(moment))

        deadline = Deadline(ends_before, run.cleanup.enter_context(running_clock()).now)
        host.safe_points.before_asking = lambda: host.safe_points.request(_TIME_LIMIT) if deadline.is_near() else None
        run.cleanup.enter_context(saving_inside(host.module, deadline.timing_a_save))
        return deadline

    def _make_folder(self) -> None:
        """A wrong path must not wait to be found until the job has seconds left."""
        try:
            self.dirpath.mkdir(parents=True, exist_ok=True)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot make the folder {self.dirpath}: {error.strerror or error}. Give Preemption another `dirpath`."
            ) from None

    def _respond(self, host: TrainerHost, own_reasons: set[str], earlier: EarlierHandlers, requests: Requests) -> None:
        if own_reasons.isdisjoint(requests):
            host.safe_points.respond_as_lightning_would(requests)
            return
        path, is_over = self._save_and_report(host, requests)
        reasons = {*requests, *host.safe_points.take_requests()}  # The job may have been cancelled during the save.
        speaks_to_slurm = host.group.rank == 0 and slurm.is_in_a_job()
        # The handler of a warning would requeue the job, and so undo a `scancel` that has come since.
        is_cancelled = host.group.any([speaks_to_slurm and {"SIGTERM"} < reasons and slurm.was_cancelled()])[0]
        earlier.due = {"SIGTERM"} if is_cancelled else set(reasons)
        if is_over:  # A restart would have nothing to do, and would skip the hooks at the end of training.
            return
        host.safe_points.let_ranks_exit_apart()
        host.group.wait_for_all()
        try:
            earlier.run()  # A handler that raises or exits has decided whether the job comes back.
            wants_requeue = host.safe_points.allows_requeue if self.requeue is None else self.requeue
            if wants_requeue and speaks_to_slurm:
                slurm.requeue(after_sigterm="SIGTERM" in reasons)
        finally:
            with suppress(RuntimeError):  # A handler may have ended its rank on the spot.
                host.group.wait_for_all()  # A launcher ends all ranks as soon as one has left.
        raise Preempted(self.EXIT_CODE, path)

    def _save_and_report(self, host: TrainerHost, requests: Requests) -> tuple[str, bool]:
        """Returns the checkpoint's path, and whether training is complete."""
        if host.safe_points.is_in_a_trial:  # A restart must not go on from a trial's weights.
            path, is_over, outcome = "", False, "The Tuner's trial is not saved. The run stops."
        else:
            path = unused_path(host.group, str(self.dirpath), f"preempted-step={host.step}")
            host.trainer.save_checkpoint(path)
            is_over = host.safe_points.is_training_over
            outcome = f"Saved {path}. {'Training is complete' if is_over else 'The run stops'}."
        causes = " ".join(
            f"{reason} is near." if reason == _TIME_LIMIT else f"{reason} reached rank {names.listed(map(str, ranks))}."
            for reason, ranks in requests.items()
        )
        report_incident(
            host,
            "preemption",
            f"Step {host.step}: {causes} {outcome}",
            step=host.step,
            count=1,
            routine=True,
            ranks=sorted({rank for ranks in requests.values() for rank in ranks}),
            checkpoint=path,
        )
        return path, is_over
