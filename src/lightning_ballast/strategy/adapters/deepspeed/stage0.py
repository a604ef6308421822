"""What all DeepSpeed stages share, and stage 0, where every rank holds every tensor."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.adapters.deepspeed.updates import DeepSpeedUpdates, Windows
from lightning_ballast.strategy.adapters.replicated import Located, ReplicatedAdapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.updates import Updates
from lightning_ballast.strategy.versions import of_deepspeed, require


class DeepSpeedAdapter(ReplicatedAdapter):
    """Stage 0 in fp32, and stages 0 to 2 outside `fit`: the parameters are their own masters."""

    _updates_class = DeepSpeedUpdates
    _needs: tuple[str, ...] = ()
    """The attributes of the optimizer wrapper that the adapter reads."""

    def __init__(self, module: nn.Module, group: Group, engine: Any) -> None:
        super().__init__(module, group)
        self._engine = engine
        self._wrapper = engine.optimizer
        require(self._wrapper, *self._needs)

    @override
    def at_boundary(self) -> bool:
        return self._engine.is_gradient_accumulation_boundary()

    @override
    def watch_step(self, optimizer: Optimizer) -> Callable[[bool], bool]:
        # Not `was_step_applied()`: in manual optimization the next micro-batch may reset it before it is read.
        def applied_steps() -> int:
            return self._engine.global_steps - self._engine.skipped_steps

        before = applied_steps()
        return lambda _: applied_steps() > before

    @override
    def own_clipping(self) -> str | None:
        limit = self._engine.gradient_clipping()
        return f'`"gradient_clipping": {limit}` in the DeepSpeed config' if limit > 0 else None

    @override
    def check_training(self) -> None:
        count = self._engine.gradient_accumulation_steps()
        if count == 1:
            return
        message = (
            f"With accumulate_grad_batches={count}, Lightning and DeepSpeed both divide the loss, so gradients are "
            f"1/{count} of DDP's. Norms and clip thresholds describe the gradients that the optimizer receives."
        )
        batches = self.trainer.num_training_batches
        if isinstance(batches, int) and batches % count:
            message += (
                f" Also, an epoch has {batches} batches, which is no multiple of {count}: DeepSpeed's steps will "
                "drift from `global_step`, and it will not resume exactly. Set `limit_train_batches` to a multiple."
            )
        log.warning(message)

    @override
    def loss_scale(self) -> float | None:
        return float(self._wrapper.loss_scale) if self._engine.fp16_enabled() else None

    @cached_property
    def updates(self) -> Updates:
        return self._updates_class(self, self._engine, self._windows)

    def _windows(self) -> Windows:
        held = (parameter for group in self._wrapper.param_groups for parameter in group["params"])
        return {parameter: [(self._name_of(parameter), slice(None))] for parameter in held}

    @override
    def _loss_scale(self, optimizer: Optimizer) -> Tensor | float | None:
        return self.loss_scale()


class HalfStage0Adapter(DeepSpeedAdapter):
    """Stage 0 in 16-bit: each trained parameter has a whole fp32 master."""

    _needs = ("fp16_groups", "fp32_groups")

    @override
    def check_training(self) -> None:
        if self._engine.fp16_enabled() and self._engine.loss_scale() != 1:
            raise UnsupportedError(
                "DeepSpeed's stage 0 in fp16 divides the gradients by a loss scale that it never applied, so its "
                "updates are far too small. Use stage 1 or higher, bf16, or `DeepSpeedStrategy(loss_scale=1)`."
            )
        of_deepspeed.warn_if_frozen_weights_decay(self._wrapper)
        super().check_training()

    @cached_property
    def _masters(self) -> dict[nn.Parameter, Tensor]:
        groups = zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups, strict=True)
        return {half: master for halves, masters in groups for half, master in zip(halves, masters, strict=True)}

    @override
    def _locate_parameter(self, parameter: nn.Parameter) -> Located:
        master = self._masters.get(parameter, parameter)
        return self._locate(lambda: master)

    @override
    def _refresh_working_copies(self, communicate: bool) -> None:
        for half, master in self._masters.items():
            half.data.copy_(master)

    @override
    def _parameter_groups(self, optimizer: Optimizer) -> list[list[nn.Parameter]]:
        return self._wrapper.fp16_groups

    @override
    def loss_scale(self) -> float | None:
        return 1.0 if self._engine.fp16_enabled() else None

    @override
    def _windows(self) -> Windows:
        return {master: [(self._name_of(half), slice(None))] for half, master in self._masters.items()}
