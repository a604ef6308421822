"""Mends the load of FSDP1's optimizer state from a sharded checkpoint under hybrid sharding.

torch's `load_sharded_optimizer_state_dict` cuts each moment into a chunk for every rank of the job, and FSDP then
gathers the chunks over the ranks of one replica alone. So a replica gets only some chunks, each in a wrong place, and
zeros for the rest. The files themselves are right.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.versions import importing, require


def gathering_moments_from_all_ranks() -> AbstractContextManager[None]:
    """Without hybrid sharding, or for the whole tensors of a full checkpoint, it changes nothing."""
    with importing("FSDP1"):
        from torch.distributed.fsdp import _optim_utils
    require(_optim_utils, "_gather_state_dict")

    def gather(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs | {"pg": None})

    return intercepted(_optim_utils, "_gather_state_dict", gather)
