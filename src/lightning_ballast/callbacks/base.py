"""What Ballast's callbacks share: a coordinator, and the life cycle of saved state."""

from pathlib import Path
from typing import Any, ClassVar, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.checkpoint.folder_saves import mark_next_save, trainer_saving_a_folder
from lightning_ballast.checkpoint.state import check_fields, check_version, seal
from lightning_ballast.frameworks import EitherCallback
from lightning_ballast.step import Coordinator, Participant
from lightning_ballast.step.reporting import report_incident
from lightning_ballast.strategy import Adapter, explain_failure, group_of, make_contiguous
from lightning_ballast.strategy.stored.marks import check_finished

_Kind = TypeVar("_Kind")


def callbacks_of(trainer: Any, kind: type[_Kind]) -> list[_Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


class BallastCallback(EitherCallback, Participant):
    """The first such callback in the Trainer's list passes Lightning's hooks to the coordinator, for all of them."""

    _coordinator: Coordinator | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = callbacks_of(trainer, BallastCallback)
        if members[0] is self:
            coordinator = Coordinator(trainer, members)
            for member in members:
                member._coordinator = coordinator

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._running.start()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation()

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation()

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if coordinator := self._led():
            coordinator.start_batch()

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if coordinator := self._led():
            coordinator.before_backward(loss)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if coordinator := self._led():
            coordinator.after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if coordinator := self._led():
            coordinator.before_optimizer_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if coordinator := self._led():
            coordinator.end_batch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if coordinator := self._led():
            coordinator.end_training()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if callbacks_of(trainer, BallastCallback)[0] is not self:
            return
        make_contiguous(trainer, checkpoint)
        if trainer_saving_a_folder() is trainer:
            mark_next_save(trainer)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """It comes before any callback is given its state."""
        if self._led() and trainer.ckpt_path is not None:
            with group_of(trainer).failing_together():
                check_finished(Path(trainer.ckpt_path))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end(failed=False)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._coordinator is not None:
            explain_failure(trainer, exception)
        self._end(failed=True)

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends each callback the module's `log` methods, which would drag the model along.
        return {key: value for key, value in vars(self).items() if key not in ("_coordinator", "log", "log_dict")}

    @property
    def _running(self) -> Coordinator:
        assert self._coordinator is not None, "a subclass that overrides `setup` must call `super().setup`"
        return self._coordinator

    @property
    def _trainer(self) -> Trainer:
        return self._running.trainer

    @property
    def _adapter(self) -> Adapter:
        """Once a loop has started."""
        return self._running.start()

    def _optimized(self) -> frozenset[str]:
        """The parameters that some optimizer holds."""
        return frozenset().union(*map(self._adapter.optimized, self._trainer.optimizers))

    def _report(self, kind: str, message: str, **details: Any) -> None:
        report_incident(self._trainer, self._adapter.group, kind, message, **details)

    def _start_evaluation(self) -> None:
        self._running.start()

    def _catch_up(self) -> None:
        if self._coordinator is not None:
            self._coordinator.catch_up()

    def _led(self) -> Coordinator | None:
        coordinator = self._coordinator
        return coordinator if coordinator is not None and coordinator.participants[0] is self else None

    def _end(self, *, failed: bool) -> None:
        if (coordinator := self._coordinator) is None:
            return
        try:
            coordinator.end(failed=failed)
        finally:
            for member in coordinator.participants:
                assert isinstance(member, BallastCallback)
                member._coordinator = None


class StatefulCallback(BallastCallback):
    """A callback that is saved in checkpoints."""

    checkpoint_key: ClassVar[str]
    """Fixed, so that a subclass reads the same checkpoints and another library's class of that name does not."""

    _loaded_in_this_run = False

    @property
    @override
    def state_key(self) -> str:
        return self.checkpoint_key

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._loaded_in_this_run = False

    @override
    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        return seal(self._save())

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, self.state_key)
        self._load(state_dict)
        self._loaded_in_this_run = True

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _checkpoint_lacks_state(self, trainer: Trainer, consequence: str) -> bool:
        """Whether the run began from a checkpoint with nothing for this callback, and warns if so."""
        if trainer.ckpt_path is None or self._loaded_in_this_run:
            return False
        log.warning(
            f"The checkpoint {trainer.ckpt_path} has no state for {self.state_key}: it holds weights only, "
            f"or was saved without this callback. {consequence}"
        )
        return True


class SteeringCallback(StatefulCallback):
    """A callback that freezes, withholds or rewinds, and so saves what that leaves untold in the optimizer's state."""

    steers = True
    _notes: dict[str, Any] | None = None

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if self._loaded_in_this_run and self._notes is not None:
            adapter.updates.load_notes(self._notes)

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._take_notes()

    @override
    def _save(self) -> dict[str, Any]:
        self._take_notes()
        return {"optimizer_notes": self._notes}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, optimizer_notes=dict | None)
        if state["optimizer_notes"] is not None:
            check_fields(state["optimizer_notes"], self.state_key, unstepped=list, missed_steps=dict)
        self._notes = state["optimizer_notes"]

    def _take_notes(self) -> None:
        coordinator = self._coordinator
        if coordinator is not None and coordinator.fitting and coordinator.adapter is not None:
            self._notes = coordinator.adapter.updates.notes()
