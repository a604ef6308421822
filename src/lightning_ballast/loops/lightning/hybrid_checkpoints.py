"""`FSDPStrategy` loads wrong optimizer moments from a sharded checkpoint under hybrid sharding."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import engine_of
from lightning_ballast.strategy.hybrid_loads import gathering_moments_from_all_ranks


def mending_hybrid_loads(trainer: Trainer) -> AbstractContextManager[None]:
    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with gathering_moments_from_all_ranks():
            return stock(*args, **kwargs)

    return patches.subscribed(trainer, {patches.READ: load} if engine_of(trainer) == "FSDP" else {})
