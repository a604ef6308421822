"""DeepSpeed's stage 0 in 16-bit takes a step on zero gradients when it starts, only to allocate the optimizer's state.

That step decays the weights, and leaves Adam's bias correction one step ahead for the whole run.
"""

from contextlib import AbstractContextManager

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.versions import importing, require


def without_an_idle_step() -> AbstractContextManager[None]:
    """Start the engine inside this block. The optimizer then makes its state in the first step, as on any engine."""
    with importing("DeepSpeed"):
        from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    require(FP16_UnfusedOptimizer, "initialize_optimizer_states")
    return intercepted(FP16_UnfusedOptimizer, "initialize_optimizer_states", lambda *_: None)
