"""Saves a run in the background, and resumes it by itself."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.checkpoints import series
from lightning_ballast.callbacks.checkpoints.recorder import Recorder
from lightning_ballast.callbacks.checkpoints.saver import Saver, Settings
from lightning_ballast.callbacks.checkpoints.starting import KEY, History, Start, count_parameters
from lightning_ballast.checkpoint.publishing import probe
from lightning_ballast.core import Batch, Phases, Restarting, Run, Saving
from lightning_ballast.core.heartbeat import Heartbeat
from lightning_ballast.core.stopping import Stopping
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import Location
from lightning_ballast.state import ModuleState, OptimizerState, Rewindable, Weights
from lightning_ballast.state.snapshot import Share
from lightning_ballast.strategy.shard import is_plain


class Checkpoints(SavedCallback):
    """Saves in the background, and makes the same command, started again, go on from the newest checkpoint.

    It also saves at the end of training, and before a signal stops the run. A `ckpt_path` is a starting point, which is
    used once. Add `ExactResume` to make the restarted run equal the undisturbed one. The folder also gets the record
    that `ballast report` reads.

    Args:
        folder: A path or URL that all ranks see, and that belongs to this run alone.
        every_n_steps: The steps between two saves. With None, it goes by the clock, and waits long enough that saves
            cost less than 1% of the time. Only a job that is young, or has crashed, saves more than once a minute.
        keep: How many of the newest to keep. It removes only its own, and only once a newer one is verified. While
            `NonFiniteGuard` or `SpikeRollback` may yet find the newest bad, it keeps at least two.
        keep_every_n_steps: It also saves at each multiple of this, and keeps those for good.
        max_failures: The run ends when this many saves in a row have failed.

    Raises:
        ConfigurationError: Another live job uses the folder, some rank does not see it, or this program has already
            ended a run there, which leaves this one nothing to train.
        CheckpointError: The folder has checkpoints, and none loads, or the newest is for another model.
        StorageError: The folder cannot be written at the start, or `max_failures` saves in a row have failed.
    """

    checkpoint_key = KEY
    needs = (Restarting, Saving, Stopping)

    def __init__(
        self,
        folder: str | Path,
        *,
        every_n_steps: arguments.Count | None = None,
        keep: arguments.Count = 3,
        keep_every_n_steps: arguments.Count | None = None,
        max_failures: arguments.Count = 3,
    ) -> None:
        self.folder = arguments.location("folder", folder)
        if self.folder.name.endswith(".ckpt"):
            raise ConfigurationError(
                f"`folder` is {self.folder}, which is the name of one checkpoint. Give the folder for all of them, and "
                "pass a checkpoint to start from as `ckpt_path`."
            )
        self.every_n_steps = _steps("every_n_steps", every_n_steps)
        self.keep = arguments.whole_number("keep", keep, at_least=1)
        self.keep_every_n_steps = _steps("keep_every_n_steps", keep_every_n_steps)
        self.max_failures = arguments.whole_number("max_failures", max_failures, at_least=1)
        self._history = History()

    @override
    def prepare(self, run: Run) -> "_Ending | None":
        restarting, stopping = run.use(Restarting), run.use(Stopping)
        run.cleanup.enter_context(restarting.owning_the_checkpoints())
        if not restarting.is_for_real:
            return None
        if threading.current_thread() is threading.main_thread():
            run.cleanup.enter_context(stopping.catching(["SIGTERM"]))
        folder = self.folder.absolute()
        settings = Settings(folder, self.every_n_steps, self.keep, self.keep_every_n_steps, self.max_failures)
        recorder = Recorder(run, folder, heartbeat := Heartbeat(folder))
        last_number = _take(folder, run, heartbeat)
        run.cleanup.callback(recorder.close)
        recorder.begin()
        start = Start(run, folder, self._history, last_number)
        saver = Saver(run, self, settings, start, heartbeat)
        run.cleanup.callback(saver.close)
        run.cleanup.callback(recorder.note_an_error)
        restarting.starter, stopping.errand, run.saves.keeper = start, saver, saver.save_now
        return _Ending(run, start, saver, recorder)

    @override
    def start(self, run: Run) -> Phases | None:
        if (ending := run.prepared[self]) is not None:
            ending.start.check_model()
            ending.saver.start()
            ending.recorder.start()
            run.cleanup.callback(_stop_saving, run)
        return ending

    @override
    def host_memory(self, run: Run) -> int:
        """The ranks together copy the training state once for a save."""
        adapter = run.adapter
        optimizers = [OptimizerState(adapter.updates, each) for each in adapter.updates.optimizers()]
        features = [each for each in run.phases.values() if isinstance(each, Rewindable)]
        dense = {name for name, shard in adapter.weights.items() if is_plain(shard.read())}
        parts = [Weights(adapter, dense), ModuleState(adapter.module), *optimizers, *features]
        return sum(Share(part, part.view(), adapter.group).nbytes for part in parts)

    @override
    def finish(self, run: Run) -> None:
        if (ending := run.prepared[self]) is not None and not self._history.has_ended:  # No training has begun.
            ending.start.check_model()
            ending.end_training()

    @override
    def _save(self) -> dict[str, Any]:
        if self._run is not None and self._run.started and self._run.host.trains:
            self._history.parameters = count_parameters(self._run)
        return self._history.state()

    @override
    def _save_alone(self) -> dict[str, Any]:
        return self._history.state()

    @override
    def _load(self, state: dict[str, Any]) -> None:
        history = History.of(state)
        if self._run is None:  # A run takes its history from the folder, whichever checkpoint it loads.
            self._history = history


@dataclass(eq=False)
class _Ending(Phases):
    """Saves at the end of training, unless there was nothing to train. It also shows the recorder each batch."""

    run: Run
    start: Start
    saver: Saver
    recorder: Recorder

    @override
    def record(self, batch: Batch) -> None:
        self.recorder.note_the_loss(batch)

    @override
    def end_training(self) -> None:
        has_trained = self.saver.has_new_steps
        if has_trained and self.run.host.group.is_alive:
            self.saver.save_now(is_the_end=True)
        elif has_trained:
            log.warning("The last steps cannot be saved, since the process group is gone. Destroy it after the loop.")
        self.start.end(has_trained=has_trained)
        if (newest := self.saver.newest or self.start.continued) is not None:
            self.run.use(Restarting).note_the_last(str(newest))


def _stop_saving(run: Run) -> None:
    """Comes at the run's end, or when it goes on without this callback."""
    run.use(Stopping).errand = run.saves.keeper = None
    run.use(Restarting).hand_back_the_checkpoints()


def _steps(name: str, value: arguments.Count | None) -> int | None:
    return None if value is None else arguments.whole_number(name, value, at_least=1)


def _take(folder: Location, run: Run, heartbeat: Heartbeat) -> int:
    """Makes the folder this job's until the run ends. It returns the number of the last save there."""
    group, last_number = run.host.group, 0
    with group.failing_together():
        if group.rank == 0:
            probe(folder)
            run.cleanup.enter_context(heartbeat.beating())
            last_number = max((member.number for member in series.members(folder)), default=0)
    follows_a_kill = heartbeat.previous is not None and not heartbeat.previous.has_ended
    job, last_number, follows_a_kill = group.gather_objects((heartbeat.job, last_number, follows_a_kill))[0]
    if last_number or follows_a_kill:
        run.use(Restarting).note_a_restart()
    with group.failing_together():
        if group.rank != 0 and not heartbeat.shows(job):
            raise ConfigurationError(
                f"Rank {group.rank} does not see in {folder} what rank 0 has written there, so no restart could load. "
                "Give all ranks the same folder, on a disk that all nodes share or in a bucket."
            )
    return last_number
