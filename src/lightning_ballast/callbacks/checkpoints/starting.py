"""Chooses the checkpoint that a run goes on from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch

from lightning_ballast import log
from lightning_ballast.checkpoint.latest import newest_that_loads
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.checkpoint.state import check_fields, check_version
from lightning_ballast.classes import is_a
from lightning_ballast.core import Run
from lightning_ballast.errors import CheckpointError
from lightning_ballast.locations import Location, locate
from lightning_ballast.redaction import redacted

KEY = "ballast.Checkpoints"


@dataclass
class History:
    """What a restart must know of the program that has saved a checkpoint."""

    starting_points: list[str] = field(default_factory=list)
    """The checkpoints that it was told to start from, and has."""
    fit: int = 0
    """How many calls of `fit` the same Trainer had completed before the one that saved."""
    first_number: int = 0
    """That of its first save since a starting point. The earlier ones are another run's, or were left by hand."""
    parameters: int | None = None
    """The model's size, since an engine may load a checkpoint of a larger model without a word."""
    has_ended: bool = False
    """Whether the running `fit` is complete. It is not saved."""

    @classmethod
    def of(cls, state: Mapping[str, Any] | None) -> "History":
        if state is None:
            return cls()
        check_version(state, KEY)
        check_fields(state, KEY, starting_points=list, fit=int, first_number=int, parameters=int | None)
        return cls(list(state["starting_points"]), state["fit"], state["first_number"], state["parameters"])

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "has_ended"}


class Start:
    """The `Starter` of one run. It brings `history` up to date."""

    def __init__(self, run: Run, folder: Location, history: History, last_number: int) -> None:
        self._run, self._folder, self.history, self._last_number = run, folder, history, last_number
        self.continued: Location | None = None
        """The folder's newest, if the run goes on from that."""

    def choose(self, named: str | None, found: str | None) -> str | None:
        history, step = self.history, self._run.host.step
        if step == 0:
            history.starting_points, history.fit, history.first_number = [], 0, 0
        else:
            history.fit += history.has_ended
        history.has_ended = False
        newest, saved = self._newest
        self.continued = None
        # The same arguments may name a relative path from another working directory, or from another mount.
        spellings = [] if named is None else [redacted(str(each)) for each in (named, locate(named).absolute())]
        if named is not None and not any(each in saved.starting_points for each in spellings):
            history.starting_points = list(dict.fromkeys([*history.starting_points, *spellings]))
            history.first_number = saved.first_number if locate(named).absolute() == newest else self._last_number + 1
            log.info(f"The run starts from {named}, and saves to {self._folder}.")
            return named
        if named is None and found is None and step > 0 and (newest is None or saved.fit < history.fit):
            log.info(f"The run goes on from step {step}, where the last one has ended, and saves to {self._folder}.")
            return None
        if newest is None:
            log.info(f"{self._folder} has no checkpoint, so the run starts from {found or 'step 0'}.")
            return found
        self.continued = newest
        history.starting_points, history.first_number = list(saved.starting_points), saved.first_number
        if str(newest) != self._run.host.resumed_from or named is not None:
            used = "" if named is None else f", and not from {named}, which it has started from before"
            log.info(f"The run goes on from {newest}{used}.")
        return str(newest)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_a_misfit = isinstance(error, RuntimeError | ValueError | KeyError) or is_a(error, "CheckpointException")
            if self.continued is None or not is_a_misfit or isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._refusal(" ".join(str(error).split())[:500].rstrip(".")) from error

    def check_model(self) -> None:
        """Refuses a model that has taken only a part of the folder's run. A larger one has failed to load by now."""
        if self.continued is None or not getattr(self._run.host.module, "strict_loading", True):
            return
        if (saved := self._newest[1].parameters or 0) > (parameters := count_parameters(self._run)):
            raise self._refusal(f"It was saved for {saved:,} parameters, and this model has {parameters:,}")

    @cached_property
    def _newest(self) -> tuple[Location | None, History]:
        group, history = self._run.host.group, None
        if (path := newest_that_loads(self._folder, group)) is None:
            return None, History()
        self._run.saves.verified = path
        with group.failing_together():
            if group.rank == 0:
                history = History.of(read_checkpoint(path).contents.get("callbacks", {}).get(KEY))
        return path, group.gather_objects(history)[0]

    def _refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot go on from {self.continued}, the newest checkpoint in its folder. {cause}. If it is another "
            "job's, give `Checkpoints` a folder of this job's own."
        )


def count_parameters(run: Run) -> int:
    return sum(shard.layout.numel for shard in run.adapter.weights.values())
