"""Gives a restarted run one log."""

from typing import Any

from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.protection.run_id import RunId
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Restarting, Run
from lightning_ballast.core.journal import Journal, Logs, check_journal


class ContinuousLog(SavedCallback):
    """Has a `CSVLogger` or a `TensorBoardLogger` go on in its files, from just where the checkpoint was saved."""

    checkpoint_key = "ballast.ContinuousLog"
    needs = (Logs,)

    def __init__(self, run_id: RunId) -> None:
        self.run_id = run_id
        self._journal: Journal | None = None
        self._loaded: dict[str, Any] | None = None

    @override
    def prepare(self, run: Run) -> list[str]:
        """Returns the logs' folders. By now `Checkpoints` has made sure that no other job uses the run's."""
        logs = run.use(Logs)
        if not run.host.trains and self._journal is not None:
            run.cleanup.enter_context(logs.adding_to(self._journal))
        if not run.use(Restarting).is_for_real:
            return []
        run_id, self._loaded = self.run_id.keep(run), None
        if self._journal is None or self._journal.run_id != run_id:
            self._journal = Journal(self.run_id.folder.absolute(), run_id)
        return run.cleanup.enter_context(logs.continuing(self._journal, lambda: self._loaded))

    @override
    def why_idle(self, run: Run) -> str | None:
        return None if run.prepared[self] else "There is no `CSVLogger` or `TensorBoardLogger`."

    @override
    def start(self, run: Run) -> None:
        if folders := run.prepared[self]:
            run.use(Logs).go_back()
            log.info(f"Log: {', '.join(folders)}")

    @override
    def _save(self) -> dict[str, Any]:
        return {"journal": self._loaded if self._journal is None else self._journal.save()}

    @override
    def _save_alone(self) -> dict[str, Any]:
        """A copy finds the log through the checkpoint that its run goes on from."""
        return {"journal": None}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, journal=dict | None)
        if state["journal"] is not None:
            check_journal(state["journal"], self.state_key)
        self._loaded = state["journal"]
