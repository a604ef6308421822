"""DeepSpeed. The optimizer wrapper, not the ZeRO stage, says where the data lives."""

from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.adapters.deepspeed.base import DeepSpeedAdapter, HalfStage0Adapter
from lightning_ballast.strategy.adapters.deepspeed.partitioned import BF16Adapter, Zero12Adapter
from lightning_ballast.strategy.adapters.deepspeed.settings import check_settings
from lightning_ballast.strategy.adapters.deepspeed.stage3 import Zero3Adapter, Zero3InferenceAdapter
from lightning_ballast.strategy.model import Setup
from lightning_ballast.strategy.versions import require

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
    check_settings(engine)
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
