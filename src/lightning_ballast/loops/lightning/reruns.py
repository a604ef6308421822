"""Calls `training_step` once more, with the Trainer as it was at that batch, and without moving the Trainer on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from lightning_ballast.loops.lightning.packages import package_of
from lightning_ballast.patching import intercepted


class Counters(NamedTuple):
    """What `training_step` may read from the Trainer."""

    step: int
    epoch: int
    batch: int
    total_batch: int


class Reruns:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer

    def counters(self) -> Counters:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        return Counters(loop.global_step, trainer.current_epoch, loop.batch_idx, loop.total_batch_idx)

    def autocast_dtype(self) -> torch.dtype | None:
        """What the Trainer casts to in `training_step`, if anything."""
        kind = self._trainer.strategy.root_device.type
        with self._trainer.precision_plugin.train_step_context():
            return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def training_step(self, arguments: Sequence[Any], counters: Counters, backward: Callable[..., None]) -> Any:
        """Nothing is logged, no optimizer or scheduler steps, and `backward` stands in for `manual_backward`."""
        trainer, strategy = self._trainer, self._trainer.strategy
        with ExitStack() as patches:
            patches.enter_context(self._showing(counters))
            patches.callback(setattr, trainer, "_loggers", trainer._loggers)
            trainer._loggers = [DummyLogger() for _ in trainer._loggers]
            for owner, name, stand_in in (
                (trainer.lightning_module, "log", _nothing),
                (strategy, "backward", lambda _, loss, optimizer, *args, **kwargs: backward(loss, *args, **kwargs)),
                (strategy, "optimizer_step", lambda _, optimizer, closure, *args, **kwargs: closure()),
                *((config.scheduler, "step", _nothing) for config in trainer.lr_scheduler_configs),
            ):
                patches.enter_context(intercepted(owner, name, stand_in))
            return strategy.training_step(*arguments)

    def loss_of(self, output: Any) -> Tensor | None:
        """What Lightning would run a backward on, once `training_step` has returned this."""
        if not self._trainer.lightning_module.automatic_optimization:
            return None
        return output["loss"] if isinstance(output, Mapping) else output

    @contextmanager
    def _showing(self, counters: Counters) -> Iterator[None]:
        fit, loop = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        with ExitStack() as afterwards:
            for tracker, name, value in (
                (loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", counters.step),
                (loop.manual_optimization.optim_step_progress.total, "completed", counters.step),
                (fit.epoch_progress.current, "processed", counters.epoch),
                (loop.batch_progress.current, "ready", counters.batch + 1),
                (loop.batch_progress.total, "ready", counters.total_batch + 1),
            ):
                afterwards.callback(setattr, tracker, name, getattr(tracker, name))
                setattr(tracker, name, value)
            yield


@contextmanager
def with_an_idle_trainer(module: Any, rank: int) -> Iterator[Reruns]:
    """Lends a LightningModule a Trainer that runs nothing, since `training_step` may read from one."""
    package = import_module("pytorch_lightning" if package_of(module) == "pytorch_lightning" else "lightning.pytorch")
    trainer = package.Trainer(
        strategy=package.strategies.SingleDeviceStrategy(module.device),
        accelerator=module.device.type,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.strategy.connect(module)
    trainer.strategy.global_rank, trainer.training = rank, True
    trainer.state.fn = package.trainer.states.TrainerFn.FITTING
    earlier, module.trainer = module._trainer, trainer
    try:
        if not module.automatic_optimization:
            trainer.strategy.setup_optimizers(trainer)
        yield Reruns(trainer)
    finally:
        module.trainer = earlier


def _nothing(*_: Any, **__: Any) -> None:
    pass
