"""Stage 0 in 16-bit, where every rank holds every tensor and a master of it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.adapters.deepspeed.base import DeepSpeedAdapter
from lightning_ballast.strategy.loading import Windows
from lightning_ballast.strategy.model import Located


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

    @cached_property
    def _masters(self) -> dict[nn.Parameter, Tensor]:
        groups = zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups, strict=True)
        return {half: master for halves, masters in groups for half, master in zip(halves, masters, strict=True)}

    @override
    def _locate_parameter(self, parameter: nn.Parameter) -> Located:
        master = self._masters.get(parameter, parameter)
        return self._locate(lambda: master)

    @override
    def _holder_of(self, parameter: nn.Parameter) -> tuple[Tensor, str | None]:
        return self._masters.get(parameter, parameter), None

    @override
    def _refresh_working_copies(self, communicate: bool) -> None:
        for half, master in self._masters.items():
            half.data.copy_(master)

    @override
    def _parameter_groups(self, optimizer: Optimizer) -> list[list[nn.Parameter]]:
        return self._wrapper.fp16_groups

    @override
    def _settings_and_parameters(self, optimizer: Optimizer) -> Iterable[tuple[dict[str, Any], list[nn.Parameter]]]:
        return zip(self._wrapper.optimizer.param_groups, self._wrapper.fp16_groups, strict=True)

    @override
    def loss_scale(self) -> float | None:
        return 1.0 if self._engine.fp16_enabled() else None

    @override
    def _windows(self) -> Windows:
        return {master: [(self._name_of(half), slice(None))] for half, master in self._masters.items()}
