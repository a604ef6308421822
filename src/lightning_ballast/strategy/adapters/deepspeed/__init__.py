"""Picks DeepSpeed's adapter, and refuses the features that no adapter supports.

The optimizer wrapper, not the ZeRO stage, says where the data lives.
"""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.adapters.deepspeed.base import DeepSpeedAdapter, HalfStage0Adapter
from lightning_ballast.strategy.adapters.deepspeed.partitioned import BF16Adapter, Zero12Adapter
from lightning_ballast.strategy.adapters.deepspeed.stage3 import Zero3Adapter, Zero3InferenceAdapter
from lightning_ballast.strategy.model import Setup
from lightning_ballast.strategy.versions import of_deepspeed, require

# By exact type: DeepSpeed's subclasses of these (SuperOffload, Reflow) keep their data elsewhere.
_ADAPTERS: dict[type, type[DeepSpeedAdapter]] = {
    FP16_UnfusedOptimizer: HalfStage0Adapter,
    DeepSpeedZeroOptimizer: Zero12Adapter,
    BF16_Optimizer: BF16Adapter,
    DeepSpeedZeroOptimizer_Stage3: Zero3Adapter,
    DeepSpeedZeRoOffload: Zero3InferenceAdapter,
}


def deepspeed_adapter(setup: Setup) -> Adapter:
    engine: Any = setup.wrapped
    require(engine, "_config", "basic_optimizer", "global_steps", "skipped_steps", "_get_zero_frozen_param_attributes")
    _check_settings(engine)
    # An engine that only evaluates may wrap a dummy optimizer, which has no masters.
    is_dummy = not getattr(engine.optimizer, "using_real_optimizer", True)
    if engine.optimizer is None or engine.optimizer is engine.basic_optimizer or is_dummy:
        return DeepSpeedAdapter(setup)
    if type(engine.optimizer) not in _ADAPTERS:
        raise UnsupportedError(
            f"DeepSpeed wrapped the optimizer in {type(engine.optimizer).__name__}, and Ballast does not know where "
            "that keeps weights and gradients. Use plain ZeRO stage 1, 2 or 3, or stage 0 with a torch optimizer."
        )
    return _ADAPTERS[type(engine.optimizer)](setup)


def check_config(config: Mapping[str, Any]) -> None:
    """Refuses a decoupled checkpoint writer. Call it before the engine starts, which launches that process."""
    writer = (config.get("checkpoint") or {}).get("writer") or {}
    if writer.get("decoupled") or config.get("datastates_ckpt", False) is not False:
        raise UnsupportedError(
            "Ballast does not support DeepSpeed's decoupled checkpoint writers. They finish a save one step later, so "
            "a folder would be marked as whole too early, and might hold an average that was swapped in meanwhile. "
            "Set `checkpoint.writer.decoupled` to false, and remove `datastates_ckpt` from the config."
        )


def _check_settings(engine: Any) -> None:
    """Refuses the features that put weights or gradients where the adapters do not look."""
    zero = engine._config.zero_config
    require(engine, "has_moe_layers", "mp_world_size", "sequence_parallel_size")
    require(engine, "optimizer_name", "torch_autocast_dtype", "torch_autocast_enabled")
    require(zero, "zenflow", "zero_hpz_partition_size", "zero_quantized_nontrainable_weights")
    offloads = [offload.device for offload in (zero.offload_optimizer, zero.offload_param) if offload is not None]
    refused = {
        "NVMe offload": ("nvme" in offloads, "Offload to 'cpu' instead."),
        "mixture-of-experts layers": (engine.has_moe_layers, "Use ModelParallelStrategy for sharded experts."),
        "model or sequence parallelism": (
            engine.mp_world_size > 1 or engine.sequence_parallel_size > 1,
            "Use ModelParallelStrategy for it.",
        ),
        "ZenFlow": (zero.zenflow is not None, "It updates some weights between the steps. Remove it from the config."),
        "`managed_gradient_accumulation: false`": (
            not of_deepspeed.manages_accumulation(engine),
            "The gradients are then reduced inside the step. Remove it, and use `accumulate_grad_batches`.",
        ),
        "`zero_hpz_partition_size`": (zero.zero_hpz_partition_size > 1, "Remove it from the config."),
        "`zero_quantized_nontrainable_weights`": (
            zero.zero_quantized_nontrainable_weights,
            "Remove it from the config.",
        ),
        "`torch_autocast` in float16": (
            engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16,
            "Use `Trainer(precision='16-mixed')` instead.",
        ),
        "Muon optimizer": (
            engine.optimizer_name() == "muon" or "muon" in type(engine.basic_optimizer).__module__.lower(),
            "It replaces the gradients during backward. Use another optimizer, or torch's Muon under DDP or FSDP2.",
        ),
    }
    for feature, (in_use, way_out) in refused.items():
        if in_use:
            raise UnsupportedError(f"Ballast does not support DeepSpeed's {feature}. {way_out}")
