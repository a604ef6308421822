"""Saves and stops when the job is about to be ended."""

import signal
import threading
import time
import typing
from datetime import timedelta
from functools import partial
from pathlib import Path

from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.preemption import slurm
from lightning_ballast.callbacks.preemption.deadline import Deadline
from lightning_ballast.callbacks.preemption.workers import shielding_loader_workers
from lightning_ballast.core import Run
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import Preempted, StorageError
from lightning_ballast.loops.lightning import LightningHooks, TrainerHost
from lightning_ballast.loops.lightning.safe_points import Requests
from lightning_ballast.loops.lightning.saves import saving_inside, unused_path

_TIME_LIMIT = "The time limit"


class Preemption(LightningHooks):
    """On SIGTERM or SIGUSR1 to any rank, or when time is running out, all ranks save one checkpoint and exit.

    That happens at the next step boundary or validation batch. The checkpoint has a new name, and the exit code is 75.
    With `ExactResume`, the continued run equals the uninterrupted one.

    Args:
        dirpath: The folder or URL for the checkpoint. Resume with `ckpt_path=lb.latest_checkpoint(dirpath)`.
        time_limit: The seconds, from the making of this callback, by which the run must have saved and stopped. Under
            SLURM, the job's end time counts too.
        requeue: Whether a SLURM job puts itself back in the queue, after SIGUSR1 or at its time limit.

    Raises:
        Preempted: On all ranks, once the checkpoint is whole. It is a `SystemExit`.
        StorageError: At the start, if `dirpath` cannot be made.
    """

    EXIT_CODE = 75
    """It is EX_TEMPFAIL of sysexits.h, which asks for another try."""
    needs_a_trainer = True

    def __init__(
        self, dirpath: str | Path, *, time_limit: float | timedelta | None = None, requeue: bool = True
    ) -> None:
        self.dirpath = arguments.location("dirpath", dirpath)
        seconds = time_limit.total_seconds() if isinstance(time_limit, timedelta) else time_limit
        self.time_limit = None if seconds is None else arguments.number("time_limit", seconds, above=0)
        self.requeue = arguments.flag("requeue", requeue)
        self._made_at = time.time()

    @override
    def prepare(self, run: Run) -> Deadline | None:
        host = typing.cast(TrainerHost, run.host)
        if not host.trains:
            return None
        self._catch_signals(run, host)
        with host.group.failing_together():
            self._make_folder()
        host.safe_points.respond = partial(self._stop, host)
        ends = [self.time_limit and self._made_at + self.time_limit, host.group.rank == 0 and slurm.end_time()]
        if (end := min(filter(None, ends), default=None)) is None:
            return None
        deadline = Deadline(end)
        host.safe_points.before_asking = lambda: host.safe_points.request(_TIME_LIMIT) if deadline.is_near() else None
        run.cleanup.enter_context(saving_inside(host.module, deadline.timing_a_save))
        return deadline

    @override
    def start(self, run: Run) -> None:
        if (deadline := run.prepared[self]) is not None:
            deadline.guess_saving_time(sum(shard.layout.numel for shard in run.adapter.weights.values()))

    def _catch_signals(self, run: Run, host: TrainerHost) -> None:
        if threading.current_thread() is not threading.main_thread():
            log.warning("`fit` runs outside the main thread, where no signal arrives. Only a time limit will stop it.")
            return
        signals = {signal.SIGTERM, signal.SIGUSR1, host.safe_points.requeue_signal}
        for number in signals:
            run.cleanup.enter_context(host.safe_points.catching(number))
        run.cleanup.enter_context(shielding_loader_workers(signals))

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

    def _stop(self, host: TrainerHost, requests: Requests) -> None:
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
        if is_over:  # A restart would have nothing to do, and would skip the hooks at the end of training.
            return
        # SIGTERM means that the job was cancelled, or that SLURM will requeue it by itself.
        if self.requeue and "SIGTERM" not in requests and host.group.rank == 0:
            slurm.requeue()
        host.safe_points.let_ranks_exit_apart()
        host.group.wait_for_all()  # A launcher ends all ranks as soon as one has left.
        raise Preempted(self.EXIT_CODE, path)
