"""An exponential moving average of the weights."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import StatefulCallback
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.foreign import ForeignAverage
from lightning_ballast.checkpoint.live_saves import saving_live_weights
from lightning_ballast.checkpoint.tensors import check_fit
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import ConstantDecay, DecayRule
from lightning_ballast.shardwise.average import Average, Storage
from lightning_ballast.shardwise.placement import PLACEMENTS
from lightning_ballast.shardwise.swap import Swap, live_values, overwrite
from lightning_ballast.step import Step
from lightning_ballast.strategy import Adapter, Shard, adapter_for_module


class EMA(StatefulCallback):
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
    ) -> None:
        self.rule = decay if isinstance(decay, DecayRule) else ConstantDecay(decay)
        self.every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, at_least=1)
        self.start_step = arguments.whole_number("start_step", start_step, at_least=0)
        self.buffers = arguments.choice("buffers", buffers, ("average", "copy"))
        self.exclude = arguments.patterns("exclude", exclude)
        self._storage = Storage(
            arguments.choice("placement", placement, PLACEMENTS),
            None if device is None else arguments.device("device", device),
            arguments.flag("pin_memory", pin_memory),
        )
        self._state = AverageState()
        self._model: weakref.ref[nn.Module] | None = None
        self._candidates: dict[str, Shard] = {}
        self._waiting: list[Shard] = []
        self._foreign: ForeignAverage | None = None
        self._swap: Swap | None = None
        self._evaluation = ExitStack()
        self._written_buffers: set[str] = set()

    @property
    def num_updates(self) -> int:
        return self._state.num_updates

    @property
    def local_bytes(self) -> int:
        """The memory that the average takes on this rank."""
        return self._state.average.local_bytes if self._state.average else 0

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
                check_fit(shapes, adapter.weights | adapter.buffers, self.state_key)
                overwrite(adapter, rest)
            overwrite(adapter, average)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._refuse_while_swapped("Starting a Trainer, which evaluates with the average by itself,")
        super().setup(trainer, pl_module, stage)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._foreign = None if self.state_key in checkpoint["callbacks"] else ForeignAverage.find(checkpoint)

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        fitting = trainer.state.fn == "fit"
        candidates = self._select(adapter)
        outcome = "The average starts afresh." if fitting else "The live weights are used."
        foreign, self._foreign = self._foreign, None
        if foreign is not None:
            self._state = foreign.adopt(adapter, candidates.__contains__, trainer.global_step, self.start_step)
            log.info(f"EMA found the state of {foreign.writer}. {'It takes over.' if foreign.ready else outcome}")
        elif self._checkpoint_lacks_state(trainer, outcome):
            self._state = AverageState(applied_steps=trainer.global_step)  # `start_step` may be long past
        elif self._model is not None and self._model() is not adapter.module:
            log.warning(f"EMA was last used with another model, whose average it now drops. {outcome}")
            self._state = AverageState()
        elif not fitting and not self.num_updates:
            log.warning(f"EMA has made no update yet. {outcome}")
        self._candidates = candidates
        if self._state.begun:
            self._take_over(self._state, adapter)
        self._model = weakref.ref(adapter.module)
        self._state.aliases = {alias: name for name, shard in candidates.items() for alias in shard.aliases}

    @override
    def start_batch(self) -> None:
        self._refuse_while_swapped("Training")
        state, adapter = self._state, self._start()
        if state.average is None and state.applied_steps >= self.start_step:
            state.average = Average(adapter.group)
            self._follow(state.average, adapter)

    @override
    def before_update(self, step: Step) -> None:
        self._refuse_while_swapped("An optimizer step")
        # A weight is its own average until it first trains, so it needs no memory until then.
        if self._state.average is not None and self._waiting:
            held = step.names
            if training := [shard for shard in self._waiting if shard.trainable and shard.name in held]:
                self._state.average.add(training, self._storage)
                self._waiting = [shard for shard in self._waiting if shard.name not in self._state.average.parts]

    @override
    def end_batch(self, applied: list[Step]) -> None:
        if all(step.names.isdisjoint(self._candidates) for step in applied):
            return
        state = self._state
        state.applied_steps += 1
        if state.average is not None:
            state.averaged_steps += 1
            if state.averaged_steps % self.every_n_steps == 0:
                state.average.update(self.rule.over(self.every_n_steps, state.averaged_steps))
                state.num_updates += 1

    @override
    def mark(self) -> Any:
        return replace(self._state, average=None), self._state.average and frozenset(self._state.average.parts)

    @override
    def rewind(self, mark: Any) -> None:
        counters, averaged = mark
        self._state = replace(counters, average=None if averaged is None else self._state.average)
        if self._state.average is not None:
            self._state.average.keep_only([shard for shard in self._candidates.values() if shard.name in averaged])
            self._waiting = [shard for shard in self._candidates.values() if shard.name not in averaged]

    @override
    def rewound_tensors(self) -> dict[str, Tensor]:
        return {name: part.values for name, part in self._state.average.parts.items()} if self._state.average else {}

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._evaluation.close()
        self._foreign = None
        shards, self._candidates, self._waiting = self._candidates, {}, []
        if (average := self._state.average) is not None:
            average.release()
            # Like the model, which Lightning has just moved there: rank 0 can then export it without the others.
            if not failed and shards and all(shard.layout.replicated for shard in shards.values()):
                average.replicate_on_host()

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
        return {**super().__getstate__(), "_model": None, "_candidates": {}, "_waiting": []}

    @override
    def _start_evaluation(self) -> None:
        self._evaluation.enter_context(self.averaged(self._start().module))

    @override
    def _save(self) -> dict[str, Any]:
        with self._live():
            return self._state.save()

    @override
    def _load(self, state: dict[str, Any]) -> None:
        self._refuse_while_swapped("Loading a state")
        loaded = AverageState.load(state, self.state_key)
        running = self._coordinator and self._coordinator.adapter
        if not running:
            self._model = None  # the state belongs to whichever model runs next
        elif loaded.begun:
            self._take_over(loaded, running)
        self._state = loaded

    def _select(self, adapter: Adapter) -> dict[str, Shard]:
        """The tensors that are averaged, once they train."""
        shards = adapter.weights | adapter.buffers
        excluded = names.resolve(self.exclude, {n: shard.aliases for n, shard in shards.items()}, argument="exclude")
        if excluded.issuperset(adapter.weights):
            raise ConfigurationError(
                f"EMA has nothing to average: `exclude={list(self.exclude)}` leaves none of the model's "
                f"{len(adapter.weights)} parameters. Exclude less, or remove the callback."
            )
        return {
            name: shard
            for name, shard in shards.items()
            if name not in excluded
            and (shard.parameter is not None or (self.buffers == "average" and shard.read().is_floating_point()))
        }

    def _take_over(self, state: AverageState, adapter: Adapter) -> None:
        state.check_reachable(adapter)
        average = state.bind(adapter, self.state_key)
        if self._coordinator is not None and self._coordinator.fitting:
            self._follow(average, adapter)

    def _follow(self, average: Average, adapter: Adapter) -> None:
        """Makes the average ready for updates."""
        shards = self._candidates.values()
        average.follow([shard for shard in shards if shard.name in average.parts], self._storage, adapter.group)
        # Buffers start now, before a forward writes to them.
        average.add([s for s in shards if s.parameter is None and s.name not in average.parts], self._storage)
        self._waiting = [shard for shard in shards if shard.name not in average.parts]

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
