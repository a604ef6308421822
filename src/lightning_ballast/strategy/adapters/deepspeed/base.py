"""What all of DeepSpeed's stages share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from deepspeed.runtime.torch_autocast import autocast_if_enabled
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.adapters.deepspeed.updates import DeepSpeedUpdates
from lightning_ballast.strategy.loading import Windows
from lightning_ballast.strategy.setup import Setup
from lightning_ballast.strategy.shard import Shard
from lightning_ballast.strategy.updates import Updates
from lightning_ballast.strategy.versions import require


class DeepSpeedAdapter(Adapter):
    """Stage 0 in fp32, and stages 0 to 2 outside `fit`: the parameters are their own masters."""

    _updates_class = DeepSpeedUpdates
    _needs: tuple[str, ...] = ()
    """The attributes of the optimizer wrapper that the adapter reads."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._engine: Any = setup.wrapped
        self._wrapper: Any = self._engine.optimizer
        require(self._wrapper, *self._needs)

    @override
    def at_boundary(self) -> bool:
        return self._engine.is_gradient_accumulation_boundary()

    @override
    def watch_step(self, optimizer: Optimizer) -> Callable[[bool], bool]:
        # Not `was_step_applied()`: in manual optimization the next micro-batch may reset it before it is read.
        engine = self._engine
        before = engine.global_steps - engine.skipped_steps
        return lambda _: engine.global_steps - engine.skipped_steps > before

    @override
    @contextmanager
    def rerunning(self) -> Iterator[None]:
        """The engine's own forward would hook its outputs, and so count the backward as a micro-step."""

        def past_the_engine(_: Any, *args: Any, **kwargs: Any) -> Any:
            with autocast_if_enabled(self._engine):
                return self._engine.module(*args, **kwargs)

        with super().rerunning(), intercepted(self._engine, "forward", past_the_engine):
            yield

    @override
    def set_loss_scale(self, state: Mapping[str, Any]) -> None:
        if self._engine.fp16_enabled() and self._engine.dynamic_loss_scale():
            require(self._wrapper, "loss_scaler")
            self._wrapper.loss_scaler.cur_scale = state["scale"]

    @override
    def loss_scale(self) -> float | None:
        return float(self._wrapper.loss_scale) if self._engine.fp16_enabled() else None

    @cached_property
    def updates(self) -> Updates:
        return self._updates_class(self, self._engine, self._windows)

    @override
    def _working_values(self, shard: Shard) -> Tensor:
        return shard.read() if shard.parameter is None else getattr(shard.parameter, "ds_tensor", shard.parameter)

    def _windows(self) -> Windows:
        held = (parameter for group in self._wrapper.param_groups for parameter in group["params"])
        return {parameter: [(self._name_of(parameter), slice(None))] for parameter in held}

    @override
    def _loss_scale(self, optimizer: Optimizer) -> Tensor | float | None:
        return self.loss_scale()
