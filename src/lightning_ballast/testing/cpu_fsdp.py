"""Lightning's FSDP strategy, less its demand for a GPU. The engine itself is unchanged."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch.strategies import FSDPStrategy, fsdp
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.versions import require


class CpuFSDPStrategy(FSDPStrategy):
    """FSDP on the CPU. Lightning demands a GPU for `FSDPStrategy` itself, and not for a subclass."""

    def __init__(self, **options: Any) -> None:
        require(fsdp, "_get_full_state_dict_context")
        super().__init__(**options)
        if self.cpu_offload.offload_params:
            raise UnsupportedError(
                "`cpu_offload` moves FSDP's shards from a GPU to pinned memory, so it cannot run on the CPU. "
                "Remove it, or pass `accelerator='cuda'`."
            )

    @override
    def _setup_model(self, model: nn.Module) -> nn.Module:
        if not any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            model = FullyShardedDataParallel(model, **self._wrap_options())
        self.kwargs, kwargs = {k: v for k, v in self.kwargs.items() if k != "auto_wrap_policy"}, self.kwargs
        try:
            return super()._setup_model(model)  # which now only adds activation checkpointing
        finally:
            self.kwargs = kwargs

    @override
    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return torch.distributed.fsdp.wrap.enable_wrap(wrapper_cls=FullyShardedDataParallel, **self._wrap_options())

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        with _full_state_left_in_place():
            return super().lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        with _full_state_left_in_place():
            return super().optimizer_state(optimizer)

    def _wrap_options(self) -> dict[str, Any]:
        return {
            "device_id": self.root_device,  # Lightning passes the index, and the CPU has none
            "mixed_precision": self.mixed_precision_config,
            "sharding_strategy": self.sharding_strategy,
            **self.kwargs,
        }


@contextmanager
def _full_state_left_in_place() -> Iterator[None]:
    """FSDP segfaults when it offloads a full state dict to the CPU from the CPU, and Lightning always asks it to."""

    def without_offload(module: nn.Module, world_size: int, rank0_only: bool = True) -> Any:
        configs = FullStateDictConfig(offload_to_cpu=False), FullOptimStateDictConfig(offload_to_cpu=False)
        return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, *configs)

    stock, fsdp._get_full_state_dict_context = fsdp._get_full_state_dict_context, without_offload
    try:
        yield
    finally:
        fsdp._get_full_state_dict_context = stock
