"""Makes a resumed run equal the uninterrupted one."""

from typing import Any

import torch
from typing_extensions import override

from lightning_ballast import arguments
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.resume.bookmark import gather
from lightning_ballast.callbacks.resume.migration import from_format_2
from lightning_ballast.callbacks.resume.resumable_run import ResumableRun
from lightning_ballast.callbacks.resume.sharded.stream import serving_streams
from lightning_ballast.checkpoint.average_state import PEER_SECONDS
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Loaders, Phases, Resuming, Run
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.store import all_present


class ExactResume(SavedCallback):
    """Stop at any step, and go on with the same result: to the bit on the same set-up.

    With `GlobalBatch`, it agrees up to rounding on another engine or number of ranks.

    It seeds every shuffle, sample and batch, and saves the running metrics and the position in the data. A resume
    checks that position, and starts the epoch's data again if it cannot be found. With it, `ckpt_path` takes a
    checkpoint that any engine or a `Loop` wrote, on any number of ranks.

    Args:
        seed: All the run's randomness follows from it. By default it is the last seed that torch was given, as by
            `seed_everything`. A resumed run keeps its checkpoint's.
        strict: If False, a resume takes a loader's own state even if that fails the check, which saves reading
            forward but may lose samples. Data that has changed then starts its epoch again, and is not refused.

    Raises:
        CheckpointError: The checkpoint's position does not fit the data, or its state cannot move to this engine.
        UnsupportedError: `training_step` fetches its own batches.
    """

    checkpoint_key = "ballast.ExactResume"
    needs = (Loaders, Resuming)
    holds_back_updates = restores_the_loop = True

    def __init__(self, seed: arguments.Count | None = None, *, strict: bool = True) -> None:
        self.seed = None if seed is None else arguments.whole_number("seed", seed, at_least=0)
        self.strict = arguments.flag("strict", strict)
        self._saved: dict[str, Any] | None = None
        """Where the next `fit` goes on."""
        self._after_failure: tuple[dict[str, Any], Group] | None = None

    @override
    def prepare(self, run: Run) -> ResumableRun | None:
        run.cleanup.enter_context(run.use(Resuming).from_any_engine())
        run.cleanup.enter_context(serving_streams(run))
        if not run.host.trains:
            return None
        resumable = ResumableRun(run, self, self.seed, self.strict, lambda: self._saved_for(run), self._keep)
        run.cleanup.callback(self._keep_after_failure, run, resumable)
        return resumable

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        self._after_failure = None
        return run.prepared[self]

    @override
    def _save(self) -> dict[str, Any]:
        resumable = self._run and self._run.prepared.get(self)
        if resumable and (own := resumable.export()) is not None:
            return {"resume": _whole(own, resumable.group, resumable.group)}
        if self._after_failure is not None:
            own, group = self._after_failure
            # The position in map-style data is the same on all ranks, so one rank's word is worth saving.
            present = group if all_present(group, "position", PEER_SECONDS) else Group.alone()
            self._saved, self._after_failure = _whole(own, group, present), None
        return {"resume": self._saved}

    @override
    def _save_alone(self) -> dict[str, Any]:
        if self._after_failure is None:
            return {"resume": self._saved}
        own, group = self._after_failure
        return {"resume": _whole(own, group, Group.alone())}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, resume=dict | None)
        if (saved := state["resume"]) is not None:
            check_fields(saved, self.state_key, seed=int, step=int, world_size=int, engine=str, ranks=list)
            for rank in saved["ranks"] or [None]:
                check_fields(rank, self.state_key, progress=dict, share=int, seed_class=int, loaders=list)
                check_fields(rank, self.state_key, logged=dict, metrics=dict, buffers=dict, changed_flags=dict)
                check_fields(rank, self.state_key, positions=torch.Tensor, extra_states=torch.Tensor)
            if state["format_version"] == 2:
                saved = saved | {"has_format_2": True}
        self._saved, self._after_failure = saved, None

    def _saved_for(self, run: Run) -> dict[str, Any] | None:
        """A second `fit` of one Trainer goes on from where the first has ended."""
        if run.checkpoint_lacks(self, "The position in the data is unknown, so this resume is not exact."):
            return None
        goes_on = self in run.loaded or (self._saved is not None and self._saved["step"] == run.host.step > 0)
        if not goes_on or (saved := self._saved) is None:
            return None
        return from_format_2(saved) if saved.get("has_format_2") else saved

    def _keep(self) -> None:
        """For a checkpoint that is saved after `fit`."""
        if self._run is not None and self._run.host.group.is_alive:  # A plain script may have destroyed the group.
            self._saved = self._save()["resume"]

    def _keep_after_failure(self, run: Run, resumable: ResumableRun) -> None:
        with run.tolerating(self):
            if run.failed and (own := resumable.export()) is not None:
                self._after_failure = own, resumable.group


def _whole(own: dict[str, Any], group: Group, present: Group) -> dict[str, Any]:
    shared = {key: own[key] for key in ("seed", "step", "engine")}
    ranks = gather({key: value for key, value in own.items() if key not in shared}, present)
    return shared | {"world_size": group.size, "ranks": ranks}
