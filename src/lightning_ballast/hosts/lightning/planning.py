"""Lets a feature set a Trainer's accumulation from its training loaders."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_ballast.classes import is_a
from lightning_ballast.core import Accumulation
from lightning_ballast.core.capabilities import Planner
from lightning_ballast.core.generators import putting_generators_back
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.hosts.lightning import patches, whole_steps
from lightning_ballast.hosts.lightning.data import training_loaders
from lightning_ballast.hosts.lightning.setup import check_nodes


class TrainerAccumulation(Accumulation):
    """Sets `accumulate_grad_batches` before the optimizers are made, and again whenever the loaders are."""

    divides_the_loss = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fit: Any = trainer.fit_loop
        self._given = self._planned = trainer.accumulate_grad_batches
        self._counts_steps = self._given == 1
        """Whether the Trainer's numbers of batches stand for steps. With its own accumulation, they fit one split."""
        self._loaders: Sequence[Any] | None = None
        self._reading, self._afterwards = ExitStack(), ExitStack()
        self._pass_began_at = 0
        self._may_be_tuned = self._has("BatchSizeFinder")
        """Whether the batch size is still to be searched for, so that it need not fit yet."""

    @property
    @override
    def place_in_the_pass(self) -> int:
        return self._fit.epoch_loop.batch_idx - self._pass_began_at

    @override
    @contextmanager
    def planned_by(self, planner: Planner) -> Iterator[None]:
        trainer, self._planner = self._trainer, planner
        check_nodes(trainer)
        if self._has("GradientAccumulationScheduler"):
            raise ConfigurationError(
                "GlobalBatch and GradientAccumulationScheduler would both set the accumulation. Remove one of them."
            )
        if self._fit._combined_loader is not None:
            raise ConfigurationError(
                "`trainer.estimated_stepping_batches` was read before GlobalBatch could set the accumulation, so it "
                "was wrong. Read it in `configure_optimizers`."
            )
        subscribers: patches.Subscribers = {
            patches.STRATEGY_SETUP: self._before_the_optimizers,
            patches.DEEPSPEED_START: self._start_deepspeed,
            patches.TRAINING_DATA: self._set_up_data,
            patches.FIT: self._around_fit,
            patches.EPOCH_START: self._start_epoch,
            patches.OPTIMIZATION: self._check_unchanged,
        }
        if self._counts_steps:
            subscribers[patches.VALIDATION_DUE] = partial(whole_steps.is_validation_due, trainer)
        self.is_planned = True
        self._afterwards.callback(setattr, trainer, "accumulate_grad_batches", self._given)
        with self._afterwards, self._reading, patches.subscribed(trainer, subscribers):
            yield

    def _has(self, kind: str) -> bool:
        return any(is_a(each, kind) for each in self._trainer.callbacks)

    def _plan(self, loaders: Sequence[Any]) -> None:
        self._loaders, self._planned = loaders, self._planner.plan(loaders)
        self._trainer.accumulate_grad_batches = self._planned

    def _check(self) -> None:
        self._planner.check(self._loaders or [])
        if self._given not in (1, self._planned):
            raise ConfigurationError(
                f"The Trainer has `accumulate_grad_batches={self._given}`, but GlobalBatch needs {self._planned} with "
                "this loader and these ranks. Remove `accumulate_grad_batches`, and give `val_check_interval` and "
                "`limit_train_batches` in steps."
            )
        if self._counts_steps:
            whole_steps.check_validation_interval(self._trainer)

    def _before_the_optimizers(self, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A schedule may be computed from the accumulation, and DeepSpeed reads it as it starts.

        Lightning must not set up its own loaders yet, since it would then never load their saved states.
        """
        if self._loaders is None and self._trainer.limit_train_batches != 0:
            loaders = self._early_loaders() if self._planner.needs_the_loaders else []
            if loaders is not None:
                self._plan(loaders)
        set_up(*args, **kwargs)

    def _early_loaders(self) -> list[Any] | None:
        with putting_generators_back(torch.device("cpu")):
            try:
                return training_loaders(self._trainer)
            except Exception:  # It may need what a later hook makes. Any other error comes again at its proper time.
                return None

    def _start_deepspeed(self, start: Callable[..., Any], *args: Any) -> Any:
        config, key = self._trainer.strategy.config, "gradient_accumulation_steps"
        config[key] = self._planned
        self._afterwards.callback(config.__setitem__, key, self._given)
        return start(*args)

    def _set_up_data(self, stock: Callable[[], None]) -> None:
        trainer, loaders = self._trainer, list[Any]()
        limit = trainer.limit_train_batches

        def prepare(stock_prepare: Callable[..., Any], given: Any, *args: Any, **kwargs: Any) -> Any:
            self._reading.close()
            loaders.append(given)
            self._plan(loaders)  # It comes first, since `ExactResume` goes on with a loader that Lightning refuses.
            trainer.limit_train_batches = self._in_batches(limit, None)
            loaders[-1] = loader = stock_prepare(given, *args, **kwargs)
            most = self._reading.enter_context(self._planner.reading(loaders))
            if len(loaders) == 1:
                wanted = self._in_batches(limit, most or sized_len(loader))
                is_too_many = most and (wanted if isinstance(wanted, int) else wanted * len(loader)) > most
                trainer.limit_train_batches = most if is_too_many else wanted
            return loader

        try:
            with patches.subscribed(trainer, {patches.LOADER: prepare}):
                stock()
        finally:
            trainer.limit_train_batches = limit
        if loaders and not self._may_be_tuned:
            self._check()

    def _in_batches(self, limit: float, length: int | None) -> float:
        return whole_steps.limit_in_batches(limit, self._planned, length) if self._counts_steps else limit

    def _around_fit(self, run: Callable[[], None]) -> None:
        """Lightning has saved its place in the epoch as a number of batches, which may have had another size."""
        if (saved := self._planner.saved_accumulation()) is not None:
            self._fit.setup_data()
        if saved not in (None, self._planned):
            progress, length = self._fit.epoch_loop.batch_progress, self._trainer.num_training_batches
            count, has_ended = progress.current, progress.is_last_batch and length < math.inf
            now = length if has_ended else min(count.ready // saved * self._planned, length)
            shift = now - count.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(count, name, max(getattr(count, name) + shift, 0))
        run()

    def _start_epoch(self, stock: Callable[..., None], *args: Any) -> None:
        """Lightning begins a loader with no state anew when it resumes, wherever in the epoch that is."""
        stock(*args)
        loader = self._fit._combined_loader.flattened[0]
        begins_anew = isinstance(loader, DataLoader) and not hasattr(loader, "load_state_dict")
        self._pass_began_at = self._fit.epoch_loop.batch_progress.current.ready if begins_anew else 0
        if self._may_be_tuned and self._trainer.callbacks:  # The search takes the callbacks out while it runs.
            self._may_be_tuned = False
            self._check()

    def _check_unchanged(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`StochasticWeightAveraging` may change it for its last epoch, which has no backward."""
        if (now := self._trainer.accumulate_grad_batches) != self._planned and not self._fit._skip_backward:
            raise ConfigurationError(
                f"Something has changed `trainer.accumulate_grad_batches` to {now}, but GlobalBatch needs "
                f"{self._planned}. Leave the accumulation to it, or remove it."
            )
        return run(*args, **kwargs)
