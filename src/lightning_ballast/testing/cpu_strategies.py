"""Lightning's FSDP and DeepSpeed strategies, less their demand for a GPU. The engines themselves are unchanged."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, fsdp
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.errors import ConfigurationError


class CpuFSDPStrategy(FSDPStrategy):
    """Lightning demands a GPU for `FSDPStrategy` itself, and not for a subclass."""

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


class CpuDeepSpeedStrategy(DeepSpeedStrategy):
    """Runs on DeepSpeed's own CPU accelerator, over gloo. That choice holds for the rest of the process."""

    def __init__(self, **options: Any) -> None:
        _select_cpu_accelerator()
        super().__init__(**{"process_group_backend": "gloo", **options})

    @property
    @override
    def root_device(self) -> torch.device:
        return torch.device("cpu", 0)  # DeepSpeed wants an index

    @override
    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    @override
    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def _select_cpu_accelerator() -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != "cpu":
        raise ConfigurationError(
            f"DeepSpeed has already chosen {accelerator.device_name()!r} in this process. "
            "Set DS_ACCELERATOR=cpu before it is imported, or run inside `Workers`."
        )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, and gloo does the same
    accelerator.is_fp16_supported = lambda: True  # torch computes in fp16 on any CPU
