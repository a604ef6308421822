"""Makes a feature a Lightning callback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Feature, SavedFeature
from lightning_ballast.errors import ConfigurationError, UnsupportedError, add_note
from lightning_ballast.hosts.lightning.driver import Driver
from lightning_ballast.hosts.lightning.loading import make_contiguous
from lightning_ballast.hosts.lightning.packages import EitherCallback
from lightning_ballast.hosts.lightning.run_notes import add_notes
from lightning_ballast.strategy.versions import of_torch


class LightningHooks(Feature, EitherCallback):
    """A feature with Lightning's hooks. The first in a Trainer's list passes them to the driver, for all of them."""

    _driver: Driver | None = None
    _has_users_hooks: ClassVar[bool] = False
    """Whether the user may override a hook and forget `super()`. Such a callback leads only if there is no other."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = _members(trainer)
        if _leader(members) is self:
            _refuse_second_trainer(trainer, members)
            driver = Driver(trainer, members, leader=self)
            _drive(members, driver)
            driver.setup()
            if parts := [each for each in driver.run.brought if isinstance(each, LightningHooks)]:
                _drive(parts, driver)
                driver.run.cleanup.enter_context(_listing(parts, trainer, after=self))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if driver := self._driver_if_leading():
            driver.start_fit()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if driver := self._driver_if_leading():
            driver.see_checkpoint(checkpoint)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start()

    on_test_start = on_predict_start = on_validation_start

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if driver := self._driver_if_leading():
            driver.start_batch(batch)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if driver := self._driver_if_leading():
            driver.before_backward(loss)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if driver := self._driver_if_leading():
            driver.after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if driver := self._driver_if_leading():
            driver.before_optimizer_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if driver := self._driver_if_leading():
            driver.end_batch()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        for part in self.last_parts() if self._run is None else ():  # They have left the Trainer's list.
            if isinstance(part, SavedFeature):
                checkpoint["callbacks"].setdefault(part.state_key, part.state_dict())
        if _leader(_members(trainer)) is self:
            make_contiguous(trainer, checkpoint)
            if self._run is not None:
                self._run.before_saving()
            add_notes(trainer, checkpoint)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._driver is not None and self._driver.trainer is trainer:
            self._driver.end()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._driver is not None and self._driver.trainer is trainer:
            _explain_failure(trainer, exception)
            self._driver.end(exception)

    def on_after_setup(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses `Fabric(callbacks=...)`, which calls only this hook and `on_after_optimizer_step`."""
        raise UnsupportedError(
            f"Fabric would never tell {type(self).__name__} of a training step. Take it out of "
            "`Fabric(callbacks=...)`, and train inside `lb.Loop(model, optimizer, callbacks, fabric=fabric)`."
        )

    on_after_optimizer_step = on_after_setup

    def on_init_end(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses the Trainer of Hugging Face's `transformers`, which calls this hook first."""
        raise UnsupportedError(
            f"{type(self).__name__} cannot run under Hugging Face's Trainer. Train the model under a Lightning "
            "Trainer, or in your own loop inside `lb.Loop(model, optimizer, callbacks)`."
        )

    def _driver_if_leading(self) -> Driver | None:
        driver = self._driver
        return driver if driver is not None and driver.leader is self else None

    def _start(self) -> None:
        if self._driver is None:
            raise ConfigurationError(
                f"{type(self).__name__} was not set up for this run. If a subclass overrides `setup`, call "
                "`super().setup`."
            )
        self._driver.start()


def _drive(members: list[LightningHooks], driver: Driver) -> None:
    for member in members:
        member._driver = driver
        driver.run.cleanup.callback(vars(member).pop, "_driver", None)


@contextmanager
def _listing(parts: list[LightningHooks], trainer: Any, after: LightningHooks) -> Iterator[None]:
    """Has Lightning save and load the parts as if the user had listed them. It may be going through its old list."""
    place = next(index for index, each in enumerate(trainer.callbacks) if each is after) + 1
    trainer.callbacks = [*trainer.callbacks[:place], *parts, *trainer.callbacks[place:]]
    try:
        yield
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if not any(each is part for part in parts)]


def _refuse_second_trainer(trainer: Trainer, members: list[LightningHooks]) -> None:
    for member in members:
        other = None if member._driver is None else member._driver.trainer
        if member._run is not None and other is not trainer and (other is None or other.state.status == "running"):
            raise ConfigurationError(
                f"This {type(member).__name__} is in use in a run that has not ended. Give the second Trainer "
                "callbacks of its own, or none. To evaluate the average there, run it inside `with ema.averaged():`."
            )


def _leader(members: list[LightningHooks]) -> LightningHooks:
    return min(members, key=lambda member: member._has_users_hooks)


def _members(trainer: Any) -> list[LightningHooks]:
    return [callback for callback in trainer.callbacks if isinstance(callback, LightningHooks)]


def _explain_failure(trainer: Trainer, exception: BaseException) -> None:
    """Adds the cause and the way out to a failure of the engine's that no hook comes early enough to refuse."""
    if explanation := of_torch.explain(exception):
        add_note(exception, f"Ballast: {explanation}")
    strategy: Any = trainer.strategy
    loading_for_evaluation = trainer.ckpt_path is not None and trainer.state.fn != "fit"
    cannot_load = getattr(strategy.model, "checkpoint_engine", True) is None
    is_zero3 = is_a(strategy, "DeepSpeedStrategy") and strategy.zero_stage_3
    fails_to_load = (isinstance(exception, AttributeError) and cannot_load) or "size mismatch" in str(exception)
    if loading_for_evaluation and is_zero3 and fails_to_load:
        add_note(
            exception,
            "Ballast: outside `fit`, DeepSpeed's ZeRO-3 cannot load a checkpoint folder by itself. Add "
            "`lb.ExactResume()` to the callbacks. Or make one file of its average with `ballast export`, and pass that "
            "with `DeepSpeedStrategy(load_full_weights=True)` or to any other strategy.",
        )
