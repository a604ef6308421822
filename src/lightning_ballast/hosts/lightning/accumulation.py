"""Makes DeepSpeed accumulate as DDP does.

Left alone, Lightning and DeepSpeed both divide the loss by the number of batches in a step. Each also counts those
batches by itself, and only Lightning starts again with an epoch, so their steps drift apart at an epoch's end.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.core import Phases, Run, Step
from lightning_ballast.core.notes import warn_of_the_scale
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.setup import engine_of


def accumulating_as_ddp(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Lets Lightning alone divide the loss and end the steps. On any other engine it changes nothing."""
    if engine_of(trainer) != "DeepSpeed":
        return nullcontext()
    steps = _LightningsSteps(trainer, run)
    return patches.subscribed(
        trainer,
        {
            patches.ACCUMULATION: steps.should_accumulate,
            patches.OPTIMIZATION: steps.run_batch,
            patches.ENGINE_BACKWARD: _without_second_division,
        },
    )


def zeroing_as_ddp(trainer: Trainer, run: Run) -> AbstractContextManager[None]:
    """Makes a manual `zero_grad` drop ZeRO's running sums too. Enter it before the run starts."""
    if engine_of(trainer) != "DeepSpeed" or not run.host.steps_by_hand:
        return nullcontext()
    run.phases_of_the_host.append(zeroing := _Zeroing(run))
    return patches.subscribed(trainer, {patches.ZERO_GRAD: zeroing.zero_grad})


def keeping_the_scale(trainer: Trainer, divisor: int) -> AbstractContextManager[None]:
    """Goes on dividing the loss in a run that began so, since its moments, limits and rate belong to that scale."""
    if divisor == 1:
        return nullcontext()
    warn_of_the_scale(divisor)

    def divided(backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        backward(loss / divisor, *args, **kwargs)

    return patches.subscribed(trainer, {patches.ENGINE_BACKWARD: divided})


class _LightningsSteps:
    """Tells the engine before each batch whether Lightning ends a step with it."""

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer: Any = trainer
        self._loop, self._run = trainer.fit_loop.epoch_loop, run
        self._is_inside_a_step = False

    def should_accumulate(self, _: Callable[[], bool]) -> bool:
        return not (self._loop._accumulated_batches_reached() or self._loop._num_ready_batches_reached())

    def run_batch(self, run: Callable[..., Any], optimizer: Optimizer, batch_index: int, *rest: Any) -> Any:
        if self._is_inside_a_step and batch_index % self._trainer.accumulate_grad_batches == 0:
            self._run.adapter.drop_unfinished_step()  # The epoch has ended before its announced length.
        self._is_inside_a_step = self._loop._should_accumulate()
        engine = self._trainer.strategy.model
        engine.set_gradient_accumulation_boundary(not self._is_inside_a_step)
        try:
            return run(optimizer, batch_index, *rest)
        finally:
            engine.set_gradient_accumulation_boundary(None)


class _Zeroing(Phases):
    def __init__(self, run: Run) -> None:
        self._run, self._has_gradients = run, False

    @override
    def after_backward(self) -> None:
        self._has_gradients = True

    @override
    def after_update(self, step: Step) -> None:
        self._has_gradients = False

    def zero_grad(self, _: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Calls the engine's own method. Lightning's wrapper runs it on itself, which leaves ZeRO-3's counters."""
        self._run.host.optimizers[0].zero_grad(*args, **kwargs)
        if self._has_gradients:
            self._has_gradients = False
            self._run.adapter.drop_unfinished_step()


def _without_second_division(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    backward(*args, **kwargs | {"scale_wrt_gas": False})
