"""Records enough of a run to choose the length of its average afterwards."""

import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.averaging.base import Averaging, AveragingCallback, select
from lightning_ballast.callbacks.averaging.tracker import Track
from lightning_ballast.checkpoint import shard_files
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Batch, Phases, Run, Step
from lightning_ballast.errors import CheckpointError, ConfigurationError, StorageError
from lightning_ballast.locations import Location, Url, locate
from lightning_ballast.rules import PowerDecay
from lightning_ballast.shardwise.average import AverageLocation
from lightning_ballast.strategy import Group, Shard


class PostHocEMA(AveragingCallback):
    """Tracks power-function averages and writes snapshots of them. It leaves evaluation alone.

    From those, `lb.load_averaged(path, sigma_rel=...)` and `ballast export --sigma-rel` rebuild any other width.

    Args:
        folder: The path or URL where each rank writes its own files. Give each run its own.
        sigma_rels: The widths that are tracked, as shares of the run.
        snapshot_every: The applied steps between snapshots. Some tens in a run are enough.
        every_n_steps: Update on every n-th applied step. `snapshot_every` must be a multiple of it.
        device: Where to keep the averages, such as "cpu". By default they lie beside the weights.
        buffers: "average" averages running statistics, and "copy" takes the live ones.
        include: Names or glob patterns of the modules, parameters or buffers that are averaged. By default, all.
        exclude: Those among them that keep their live values.

    Raises:
        StorageError: `folder` cannot be written, at the start or when a snapshot is due.
    """

    checkpoint_key = "ballast.PostHocEMA"

    def __init__(
        self,
        folder: str | Path,
        sigma_rels: Sequence[float] = (0.05, 0.10),
        *,
        snapshot_every: arguments.Count = 1000,
        every_n_steps: arguments.Count = 1,
        device: str | torch.device | None = None,
        buffers: Literal["average", "copy"] = "average",
        include: str | list[str] | tuple[str, ...] = (),
        exclude: str | list[str] | tuple[str, ...] = (),
    ) -> None:
        self.folder = arguments.location("folder", folder).absolute()
        rules = [PowerDecay(width) for width in arguments.as_list(sigma_rels)]
        self.sigma_rels = [rule.sigma_rel for rule in rules]
        if not rules or len(set(self.sigma_rels)) < len(rules):
            raise ConfigurationError(f"`sigma_rels` must be different widths, such as (0.05, 0.1); got {sigma_rels!r}.")
        self.snapshot_every = arguments.whole_number("snapshot_every", snapshot_every, at_least=1)
        stride = arguments.whole_number("every_n_steps", every_n_steps, at_least=1)
        if self.snapshot_every % stride:
            raise ConfigurationError(
                f"`snapshot_every={snapshot_every}` must be a multiple of `every_n_steps={stride}`."
            )
        self.buffers = arguments.choice("buffers", buffers, ("average", "copy"))
        self.include = arguments.patterns("include", include)
        self.exclude = arguments.patterns("exclude", exclude)
        location = AverageLocation("sharded", None if device is None else arguments.device("device", device), True)
        self._tracks = [Track(rule, location, stride) for rule in rules]
        self._run_id = ""
        self._snapshots: list[dict[str, Any]] = []

    @override
    def start(self, run: Run) -> Phases | None:
        host = run.host
        if not host.trains:
            return None
        with host.group.failing_together():
            _check_writable(self.folder)
        run.checkpoint_lacks(self, "The averages start afresh.")
        continues = self in run.loaded or (host.resumed_from is None and host.step > 0)
        if not (continues and self._run_id):
            self._run_id, self._snapshots = host.group.gather_objects(uuid.uuid4().hex[:8])[0], []
            for track in self._tracks:
                track.state = AverageState()
        return _Recording(
            self, run, select(run.adapter, self.include, self.exclude, with_buffers=self.buffers == "average")
        )

    @override
    def _save(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "run_id": self._run_id,
            "sigma_rels": list(self.sigma_rels),
            "every_n_steps": self._tracks[0].every_n_steps,
            "snapshots": self._snapshots,
            "averages": {i: track.state.save(f"{self.state_key}.{i}") for i, track in enumerate(self._tracks)},
        }

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, folder=str, run_id=str, sigma_rels=list, snapshots=list, averages=dict)
        if state["sigma_rels"] != self.sigma_rels:
            raise CheckpointError(
                f"The checkpoint tracked `sigma_rels={state['sigma_rels']}`, and not {self.sigma_rels}. Keep those: "
                "any other width can be rebuilt from them."
            )
        self._load_averages(list(state["averages"].values()))
        self._run_id, self._snapshots = state["run_id"], state["snapshots"]
        if self._snapshots and locate(state["folder"]) != self.folder:
            log.warning(
                f"PostHocEMA's earlier snapshots were written to {state['folder']}. Move them to {self.folder}."
            )


def _check_writable(folder: Location) -> None:
    if isinstance(folder, Url):
        folder.mkdir()
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StorageError(
            f"PostHocEMA cannot write to {folder}: {error.strerror}. Give it a `folder` that every rank may write to."
        ) from None


class _Recording(Averaging):
    def __init__(self, owner: PostHocEMA, run: Run, candidates: dict[str, Shard]) -> None:
        super().__init__(owner, run, candidates)
        self._owner, self._group = owner, run.host.group
        self._snapshot_is_due = False
        self._drop_later_snapshots()

    @override
    def before_update(self, step: Step) -> None:
        """What will thaw is in the early snapshots too, since a rebuild mixes all of them."""
        super().before_update(step)
        updates = step.adapter.updates
        if thawing := updates.frozen - updates.constant:
            for tracker in self.trackers:
                tracker.begin([shard for shard in tracker.waiting if shard.name in thawing])

    @override
    def record(self, batch: Batch) -> None:
        moved = [tracker.update(batch.applied) for tracker in self.trackers]
        self._snapshot_is_due = moved[0] and self._steps % self._owner.snapshot_every == 0

    @override
    def end_batch(self, batch: Batch) -> None:
        if not self._snapshot_is_due:
            return
        self._snapshot_is_due, owner, written = False, self._owner, []
        save_id = self._group.gather_objects(uuid.uuid4().hex[:8])[0]
        with self._group.failing_together():
            for track, width in zip(owner._tracks, owner.sigma_rels, strict=True):
                if (average := track.state.average) is not None:
                    folder = f"{owner._run_id}-step-{self._steps:09}-width-{width}"
                    described = shard_files.describe(average, folder, save_id)
                    shard_files.write(average, owner.folder, described)
                    # The newest average has the shapes, and a copy for each snapshot would swell the checkpoint.
                    written.append({"steps": self._steps, "sigma_rel": width, "files": described["files"]})
        owner._snapshots = [*owner._snapshots, *written]

    @override
    def rewind(self, mark: Any) -> None:
        super().rewind(mark)
        self._owner._snapshots = [each for each in self._owner._snapshots if each["steps"] <= self._steps]
        self._drop_later_snapshots()

    @property
    def _steps(self) -> int:
        return self.trackers[0].track.state.averaged_steps

    def _drop_later_snapshots(self) -> None:
        """They belong to steps that were undone. Each rank removes its own files, since disks may not be shared."""
        kept, group = {snapshot["files"]["folder"] for snapshot in self._owner._snapshots}, self._group
        with suppress(StorageError):  # What stays is never read, since the state does not list it.
            for folder in self._owner.folder.glob(f"{self._owner._run_id}-step-*"):
                if folder.name not in kept:
                    _remove_own_files(folder, group)


def _remove_own_files(snapshot: Location, group: Group) -> None:
    with suppress(OSError):  # Another rank may have been faster, or not be done.
        for file in snapshot.glob("rank-*"):
            if int(Path(file.name).stem.removeprefix("rank-")) % group.size == group.rank:
                file.unlink()
        snapshot.rmdir()
