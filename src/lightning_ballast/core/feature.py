"""A feature's settings, and what of it outlives a run. All else lives in the `Phases` that it makes for a run."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from typing_extensions import override

from lightning_ballast.checkpoint.state import check_fields, check_version, seal
from lightning_ballast.core.capabilities import Capability
from lightning_ballast.core.phases import Phases
from lightning_ballast.core.pickling import Pickled
from lightning_ballast.strategy import Group, ShardedModel

if TYPE_CHECKING:
    from lightning_ballast.core.run import Run


class Feature(Pickled):
    freezes: ClassVar[bool] = False
    """Whether it changes what trains, and may name parameters in `never_trains`."""
    does_without_steps: ClassVar[bool] = False
    """Whether its result is right if it is not told of an optimizer's step, although it has a phase for one."""
    restores_the_loop: ClassVar[bool] = False
    """Whether it decides where a resumed loop goes on, and with that when the schedulers step."""
    finds_faults: ClassVar[bool] = False
    """Whether it withholds bad steps, and adds what it knows of them to `Batch.faults`."""
    needs: ClassVar[Sequence[type[Capability]]] = ()
    """What it cannot do without, beyond a `Host`. A host that lacks one of these refuses it."""

    _run: "Run | None" = None

    def prepare(self, run: "Run") -> Any:
        """Comes before the model is wrapped and a checkpoint is loaded. `run.prepared` keeps the result."""

    def never_trains(self, model: ShardedModel) -> Collection[str]:
        """Returns the parameters that the engine may leave out of its buckets and partitions."""
        return ()

    def start(self, run: "Run") -> Phases | None:
        """Comes before the first batch, with the model wrapped and the checkpoint loaded."""
        return None

    def see_checkpoint(self, run: "Run", checkpoint: dict[str, Any]) -> None:
        """Comes before any feature is given its own state from that checkpoint."""

    def evaluating(self, run: "Run") -> AbstractContextManager[None]:
        """A Trainer validates, tests and predicts inside this block."""
        return nullcontext()

    def finish(self, run: "Run") -> None:
        """Comes when a Trainer's run has done its work, also if it had none and never started."""

    def showing_live_weights(self) -> AbstractContextManager[None]:
        """The model is saved inside this block."""
        return nullcontext()

    def is_saved_with_live_weights(self) -> bool:
        """Whether a Trainer's save must not take an average that a run has left in the model for its weights."""
        return False

    def saving_weights_only(
        self, module: nn.Module, features: Sequence["Feature"]
    ) -> AbstractContextManager[dict[str, Any]]:
        """A Trainer writes a weights-only checkpoint inside this block, and adds the entries that it gives."""
        return nullcontext({})


class SavedFeature(Feature):
    """A feature that has state in checkpoints."""

    checkpoint_key: ClassVar[str]
    """It is fixed, so that a subclass reads the same checkpoints, and another library's class of that name does not."""
    holds_back_updates: ClassVar[bool] = False
    """Whether it freezes, withholds or rewinds. It then saves the engine's step history with its own state."""

    step_history: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return self.checkpoint_key

    def state_dict(self) -> dict[str, Any]:
        """Call it on all ranks.

        Returns:
            Tensors and plain containers, which depend neither on the engine nor on the number of ranks.
        """
        if self._run is not None:
            self._run.before_saving()
        return self._sealed(self._save())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` returned.

        Raises:
            CheckpointError: The state is damaged, is from a newer release, or is for another model. Nothing changes.
        """
        check_version(state_dict, self.state_key)
        if self.holds_back_updates:
            check_fields(state_dict, self.state_key, optimizer_notes=dict | None)
            if state_dict["optimizer_notes"] is not None:
                check_fields(state_dict["optimizer_notes"], self.state_key, unstepped=list, missed_steps=dict)
        self._load(state_dict)
        if self.holds_back_updates:
            self.step_history = state_dict["optimizer_notes"]
        if self._run is not None:
            self._run.loaded.add(self)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "step_history"}

    @override
    def _pickled_state(self) -> dict[str, Any]:
        return self._sealed(self._save_alone())

    @override
    def _restore(self, state: dict[str, Any]) -> None:
        SavedFeature.load_state_dict(self, state)  # A user's own would look for what only their `state_dict` adds.

    def _sealed(self, state: dict[str, Any]) -> dict[str, Any]:
        history = {"optimizer_notes": self.step_history} if self.holds_back_updates else {}
        return seal(history | state)

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _save_alone(self) -> dict[str, Any]:
        """The state for a pickle. Override it if `_save` needs the other ranks, or changes anything."""
        return self._save()

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


class LastModel:
    """The model that a feature's state belongs to. It does not keep the model alive, and a copy of it is blank."""

    def __init__(self, module: nn.Module | None = None, group: Group | None = None) -> None:
        self._reference = None if module is None else weakref.ref(module)
        self.group = group

    @property
    def module(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def is_other_than(self, module: nn.Module) -> bool:
        return self._reference is not None and self._reference() is not module

    def __reduce__(self) -> tuple[type["LastModel"], tuple[()]]:
        return LastModel, ()
