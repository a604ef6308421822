"""The DeepSpeed features that put weights or gradients where the adapters do not look."""

from typing import Any

import torch

from lightning_ballast.errors import UnsupportedError


def check_settings(engine: Any) -> None:
    zero = engine._config.zero_config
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
            not engine.managed_gradient_accumulation(),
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
