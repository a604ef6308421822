"""What every save of a run goes through, whoever asks for it and whichever host writes it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.checkpoint import latest, leftovers, publishing
from lightning_ballast.checkpoint.contents import check_whole
from lightning_ballast.checkpoint.lineage import Lineage
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.checkpoint.search import Found
from lightning_ballast.core.doubt import Doubt, Mark
from lightning_ballast.core.notes import RunNotes
from lightning_ballast.core.phases import Batch, Phases
from lightning_ballast.errors import BadStepError, BallastError, CheckpointError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, exists
from lightning_ballast.strategy import Group

HALF_CHANGED = (
    "The last step was interrupted in the middle of its update, so the weights, the optimizer and the callbacks may "
    "not belong together."
)


class Saves(Phases):
    """A run's saves. It outlives the run, since a Trainer can save afterwards."""

    def __init__(self, notes: RunNotes, doubt: Doubt) -> None:
        self.notes, self.doubt = notes, doubt
        self.is_judged = False
        """Whether the step after a save may show that its weights were bad."""
        self.came_from: Location | None = None
        """The checkpoint that the run began from."""
        self.waits: list[Callable[[], None]] = []
        """Each returns once what a writer in the background has taken is written, or raises. All ranks call them."""
        self.keeper: Callable[[], str] | None = None
        """Set by a feature that owns the run's checkpoints. It saves now, on all ranks, and returns the path."""
        self.verified: Location | None = None
        """A checkpoint that has just been compared with all its checksums, so that its load need not."""
        self.timers: list[Callable[[float], None]] = []
        """Each is told how many seconds a save has taken, with its write in the background."""
        self.open: Callable[[Location], None] = open_a_fresh_checkpoint
        """How rank 0 finds out that a checkpoint is there and whole."""
        self.announce: Callable[[Location], None] = lambda _: None
        """How rank 0 tells the host's own way of resuming about a checkpoint that the host did not ask for."""
        self.folder_of_stops: Location | None = None
        """Where those checkpoints go."""
        self._folders: set[Location] = set()
        self._steps: dict[Location, int] = {}
        """That of each trusted checkpoint that the run has saved or loaded."""
        self._copies: dict[Location, Mark | None] = {}
        """Those of overwritten checkpoints, each with the moment of the save, or None if that was in doubt."""

    def go_on_from(self, checkpoint: Mapping[str, Any], path: Location) -> None:
        """Begins a branch at a checkpoint that has been loaded."""
        self.notes.lineage = Lineage.after(Lineage.of(checkpoint), checkpoint.get("global_step", 0))
        self.came_from = path
        self._steps = {path: checkpoint.get("global_step", 0)}
        self._folders.clear()

    def check_state_is_whole(self) -> None:
        if self.doubt.is_half_changed:
            raise CheckpointError(f"{HALF_CHANGED} Resume from an earlier checkpoint.")

    def prepare(self, path: Location, step: int, group: Group) -> None:
        """Brings the lineage up to date for a full save, and protects what lies at `path`. It does not communicate."""
        lineage = self.notes.lineage
        lineage.saves, lineage.in_doubt = lineage.saves + 1, self.doubt.reason is not None
        if group.rank != 0 or path.name.startswith("."):  # The Tuner's files are no place to resume from.
            return
        if lineage.ancestors and path.parent not in self._folders:
            self._folders.add(path.parent)
            latest.take_the_lead(lineage, step, path.parent, self.came_from)
        self._steps.pop(path, None)
        if lineage.in_doubt:
            log.warning(
                f"The weights in {path} are in doubt, as {self.doubt.reason}. A restart will prefer older ones."
            )
            self._keep_a_copy(path, step)
        else:
            if self.is_judged and self.keeper is None:  # A keeper has older ones.
                with suppress(OSError):  # The weights are most likely good, so the save matters more.
                    self._keep_a_copy(path, step)
            self._steps[path] = step

    @override
    def end_batch(self, batch: Batch) -> None:
        self._remove_copies(self.doubt.has_vouched_since)

    def wait(self) -> None:
        """Waits for all writers in the background. Call it on all ranks."""
        for wait in self.waits:
            wait()

    def confirm(self, path: Location, group: Group) -> None:
        """Returns once a checkpoint is written and has been opened, or raises on all ranks."""
        self.wait()
        with group.failing_together():
            if group.rank == 0:
                self.open(path)

    def end(self, error: BaseException | None, group: Group) -> None:
        """Rejects the checkpoint that the run began from, if that is why it has failed. It does not communicate."""
        doubt, start = self.doubt, self.came_from
        self.waits, self.keeper, self.open, self.announce = [], None, open_a_fresh_checkpoint, lambda _: None
        self.timers, self.is_judged = [], False
        if error is None:
            self._remove_copies(doubt.is_unchallenged_since)
        doubt.end()
        if start is None or error is None or group.rank != 0:
            return
        if isinstance(error, BadStepError) and (doubt.start_is_rejected or not doubt.applied_steps):
            latest.reject(start, is_damaged=False)
            log.warning(f"The run could not train on from {start}, so `lb.latest_checkpoint` now prefers an older one.")
        elif isinstance(error, UnfinishedCheckpointError) and not (doubt.applied_steps or self.notes.lineage.saves):
            latest.reject(start, is_damaged=True)

    def _keep_a_copy(self, path: Location, step: int) -> None:
        """Keeps the good checkpoint that a save overwrites, until a step has vouched for the new one."""
        copy, mark = path.parent / f"{path.name}.before-doubt.ckpt", self.doubt.mark_a_save()
        if copy not in self._copies:  # Otherwise no step has vouched for what lies at the path.
            if publishing.is_on_several_disks(path) or (held := _trusted_at(path)) is None:
                return
            if self.notes.lineage.continues(held.lineage, held.step):
                others = (other for other, at in self._steps.items() if held.step <= at < step)
                if mark is not None and any(map(exists, others)):
                    return
                publishing.copy_checkpoint(path, copy)
            elif copy != self.came_from:  # If the run has gone back to that copy, it is the one to keep.
                publishing.copy_checkpoint(path, copy)
        self._copies[copy] = mark

    def _remove_copies(self, is_needless: Callable[[Mark | None], bool]) -> None:
        for copy in [copy for copy, mark in self._copies.items() if is_needless(mark)]:
            del self._copies[copy]
            with suppress(OSError):  # It does no harm where it lies.
                leftovers.remove_checkpoint(copy)


def open_a_fresh_checkpoint(path: Location) -> None:
    """Refuses one that is missing or cut short. A layout that only its engine can read passes."""
    try:
        check_whole(read_checkpoint(path))
    except CheckpointError as error:
        if isinstance(error, UnfinishedCheckpointError) or isinstance(error.__cause__, OSError):
            raise


def _trusted_at(path: Location) -> Found | None:
    with suppress(BallastError):
        if exists(path) and (found := Found.at(path)) is not None and not found.is_suspect:
            return found
    return None
