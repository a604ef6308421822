"""An exponential moving average of the weights."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.averaging import AveragingCallback, Tracker, select
from lightning_ballast.callbacks.base import callbacks_of
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.foreign import ForeignAverage
from lightning_ballast.checkpoint.live_saves import saving_live_weights
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.checkpoint.tensors import check_fit
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import ConstantDecay, DecayRule
from lightning_ballast.shardwise.average import Storage
from lightning_ballast.shardwise.placement import PLACEMENTS
from lightning_ballast.shardwise.swap import Swap, live_values, overwrite
from lightning_ballast.step import Step
from lightning_ballast.strategy import Adapter, adapter_for_module


class EMA(AveragingCallback):
    """Averages the weights once for each applied optimizer step, and validates, tests and predicts with the average.

    Each rank updates its own part, in fp32 or wider, with no communication.

    Args:
        decay: The share of the old average that one step keeps, or a rule from `lightning_ballast.rules`.
        every_n_steps: Update on every n-th applied step. The decay is raised to the n-th power to keep the horizon.
        start_step: The average starts from the weights after this many applied steps.
        device: Where to keep the average, such as "cpu". By default it lies beside the weights.
        pin_memory: Pin an average that is in host memory while the weights are on CUDA.
        placement: For weights that every rank has: "sharded" gives each rank 1/N, and "rank0" gives rank 0 all.
        buffers: "average" averages float buffers, and "copy" takes the live ones. Integer buffers are always live.
        exclude: Names or glob patterns of modules, parameters or buffers that keep their live values.
        name: Tells this one from other `EMA` callbacks, in checkpoints and in `load_averaged`.
        evaluate: Whether validation, test and predict use this average. It may be True for one `EMA` alone.

    >>> EMA(0.99, exclude=["discriminator"]).rule
    ConstantDecay(decay=0.99)
    """

    checkpoint_key = "ballast.EMA"

    def __init__(
        self,
        decay: float | DecayRule = 0.999,
        *,
        every_n_steps: arguments.Count = 1,
        start_step: arguments.Count = 0,
        device: str | torch.device | None = None,
        pin_memory: bool = True,
        placement: Literal["sharded", "rank0"] = "sharded",
        buffers: Literal["average", "copy"] = "average",
        exclude: str | list[str] | tuple[str, ...] = (),
        name: str | None = None,
        evaluate: bool = True,
    ) -> None:
        self.rule = decay if isinstance(decay, DecayRule) else ConstantDecay(decay)
        self.every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, at_least=1)
        self.start_step = arguments.whole_number("start_step", start_step, at_least=0)
        self.buffers = arguments.choice("buffers", buffers, ("average", "copy"))
        self.exclude = arguments.patterns("exclude", exclude)
        self.name = None if name is None else arguments.text("name", name)
        self.evaluate = arguments.flag("evaluate", evaluate)
        storage = Storage(
            arguments.choice("placement", placement, PLACEMENTS),
            None if device is None else arguments.device("device", device),
            arguments.flag("pin_memory", pin_memory),
        )
        self._trackers = [Tracker(self.rule, storage, self.every_n_steps, self.start_step)]
        self._model: weakref.ref[nn.Module] | None = None
        self._foreign: ForeignAverage | None = None
        self._swap: Swap | None = None
        self._evaluation = ExitStack()
        self._written_buffers: set[str] = set()

    @property
    def num_updates(self) -> int:
        return self._state.num_updates

    @property
    @override
    def state_key(self) -> str:
        return f"{self.checkpoint_key}.{self.name}" if self.name else self.checkpoint_key

    @property
    def _state(self) -> AverageState:
        return self._trackers[0].state

    @contextmanager
    def averaged(self, module: nn.Module | None = None) -> Iterator[None]:
        """The model computes with the average inside the block, and has its live weights back after it.

        Enter it on every rank. `module` defaults to the model that was last run. Before the first update, and
        where the average is in use already, it changes nothing.
        """
        self._catch_up()
        if not self.num_updates or (self._swap is not None and module in (None, self._swap.adapter.module)):
            yield
            return
        self._refuse_while_swapped("Lending the average to a second model")
        adapter = self._adapter_for(module)
        swap = Swap(adapter, self._state.bind(adapter, self.state_key))
        swap.swap_in()
        self._swap = swap
        try:
            with saving_live_weights(swap):
                yield
        finally:
            self._swap = None
            swap.swap_out()
            if written := sorted(set(swap.written_buffers) - self._written_buffers):
                self._written_buffers.update(written)
                log.warning(
                    f"The buffers {names.listed(written)} were written to while the average was in the model, and "
                    "that is undone now. To keep such writes, name them in `exclude`, or use `buffers='copy'`."
                )

    def copy_to(self, module: nn.Module | None = None) -> None:
        """Overwrites the weights with the average, for good. Call it on every rank.

        `module` defaults to the model that was last run, and may also be an unsharded model of the same shape,
        which then gets the live values of all that is not averaged too.
        Before the first update it changes nothing, and warns.
        """
        self._catch_up()
        if not self.num_updates:
            log.warning("EMA has made no update yet, so `copy_to` leaves the weights as they are.")
            return
        with self._live():
            adapter = self._adapter_for(module)
            average, source = self._state.bind(adapter, self.state_key), self._model() if self._model else None
            if source is not None and source is not adapter.module:
                rest = live_values(self._adapter_for(source), but=average.parts)
                shapes = {name: part.layout.shape for name, part in rest.parts.items()}
                check_fit(shapes, adapter.tensors, self.state_key)
                overwrite(adapter, rest)
            overwrite(adapter, average)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._refuse_while_swapped("Starting a Trainer, which evaluates with the average by itself,")
        evaluating = [other for other in callbacks_of(trainer, EMA) if other.evaluate]
        if len(evaluating) > 1:
            raise ConfigurationError(
                f"{len(evaluating)} EMA callbacks would evaluate with their average. Give all but one `evaluate=False`."
            )
        super().setup(trainer, pl_module, stage)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        heir = max(callbacks_of(trainer, EMA), key=lambda other: other.evaluate)
        takes_over = heir is self and self._loading is None
        self._foreign = ForeignAverage.find(checkpoint) if takes_over else None

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        fitting = trainer.state.fn == "fit"
        candidates, (tracker,) = select(adapter, self.exclude, with_buffers=self.buffers == "average"), self._trackers
        outcome = "The average starts afresh." if fitting else "The live weights are used."
        foreign, self._foreign = self._foreign, None
        if foreign is not None:
            tracker.state = foreign.adopt(adapter, candidates.__contains__, trainer.global_step, self.start_step)
            log.info(f"EMA found the state of {foreign.writer}. {'It takes over.' if foreign.ready else outcome}")
        elif self._checkpoint_lacks_state(trainer, outcome):
            tracker.state = AverageState(applied_steps=trainer.global_step)  # `start_step` may be long past
        elif self._model is not None and self._model() is not adapter.module:
            log.warning(f"EMA was last used with another model, whose average it now drops. {outcome}")
            tracker.state = AverageState()
        elif self.evaluate and not fitting and not self.num_updates:
            log.warning(f"EMA has made no update yet. {outcome}")
        tracker.start_run(adapter, candidates, self.state_key, fitting=fitting)
        self._model = weakref.ref(adapter.module)

    @override
    def start_batch(self) -> None:
        self._refuse_while_swapped("Training")
        super().start_batch()

    @override
    def before_update(self, step: Step) -> None:
        self._refuse_while_swapped("An optimizer step")
        super().before_update(step)

    @override
    def end_batch(self, applied: list[Step]) -> None:
        self._trackers[0].end_batch(applied)

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._evaluation.close()
        self._foreign = None
        super().end_run(trainer, failed=failed)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.close()

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.close()

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.close()

    @override
    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_swapped("Pickling the callback")
        return {**super().__getstate__(), "_model": None}

    @override
    def _start_evaluation(self) -> None:
        module = self._adapter.module
        if self.evaluate:
            self._evaluation.enter_context(self.averaged(module))

    @override
    def _save(self) -> dict[str, Any]:
        with self._live():
            return {**self._state.save(self.state_key), "evaluates": self.evaluate}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        self._refuse_while_swapped("Loading a state")
        check_fields({"evaluates": True} | state, self.state_key, evaluates=bool)
        self._take_over(self._parse([state]))
        if not (self._coordinator and self._coordinator.adapter):
            self._model = None  # the state belongs to whichever model runs next

    def _adapter_for(self, module: nn.Module | None) -> Adapter:
        running = self._coordinator and self._coordinator.adapter
        if module is None and self._model is not None:
            module = self._model()
        if module is None:
            raise ConfigurationError("This EMA does not know its model yet. Pass the module as an argument.")
        adapter = running if running and running.module is module else adapter_for_module(module)
        adapter.check_editable()
        return adapter

    def _live(self) -> AbstractContextManager[None]:
        return self._swap.suspended() if self._swap else nullcontext()

    def _refuse_while_swapped(self, action: str) -> None:
        if self._swap is not None:
            raise UnsupportedError(
                f"{action} is not possible while the average is in the model. "
                "Do it outside evaluation and outside `EMA.averaged()`."
            )
