"""Where the data lives on each engine. Nothing above this layer knows which engine runs."""

from lightning_ballast.strategy.adapter import Adapter, Unit
from lightning_ballast.strategy.batches import gather_batch
from lightning_ballast.strategy.caching import Cache
from lightning_ballast.strategy.choose import choose_adapter
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.model import Setup, ShardedModel
from lightning_ballast.strategy.shard import CacheKey, Gradients, Layout, Shard
from lightning_ballast.strategy.usage import Deadlock, Usage

__all__ = [
    "Adapter",
    "Cache",
    "CacheKey",
    "Deadlock",
    "Gradients",
    "Group",
    "Layout",
    "Setup",
    "Shard",
    "ShardedModel",
    "Unit",
    "Usage",
    "choose_adapter",
    "gather_batch",
]
