"""DeepSpeed's stage 0 in 16-bit takes a step on zero gradients when it starts, only to allocate the optimizer's state.

That step decays the weights, and leaves Adam's bias correction one step ahead for the whole run.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.versions import importing, require


def without_an_idle_step() -> AbstractContextManager[None]:
    """Start the engine inside this block. The optimizer then makes its state in the first step, as on any engine."""
    with importing("DeepSpeed"):
        from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
    require(FP16_UnfusedOptimizer, "initialize_optimizer_states")
    return intercepted(FP16_UnfusedOptimizer, "initialize_optimizer_states", lambda *_: None)


# MERGED: Mends the load of FSDP1's optimizer state from a sharded checkpoint under hybrid sharding.  torch's
# MERGED: `load_sharded_optimizer_state_dict` cuts each moment into a chunk for every rank of the job, and
# MERGED: FSDP then gathers the chunks over the ranks of one replica alone. So a replica gets only some
# MERGED: chunks, each in a wrong place, and zeros for the rest. The files themselves are right.


def gathering_moments_from_all_ranks() -> AbstractContextManager[None]:
    """Without hybrid sharding, or for the whole tensors of a full checkpoint, it changes nothing."""
    with importing("FSDP1"):
        from torch.distributed.fsdp import _optim_utils
    require(_optim_utils, "_gather_state_dict")

    def gather(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs | {"pg": None})

    return intercepted(_optim_utils, "_gather_state_dict", gather)
