"""Where the data lives on each engine. Nothing above this layer knows which engine runs."""

from lightning_ballast.strategy.batches import data_share, gather_batch
from lightning_ballast.strategy.choose import adapter_for, adapter_for_module, check_strategy, group_of, saves_folders
from lightning_ballast.strategy.full_checkpoints import make_contiguous, refusing_scrambled_loads
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter, Wait
from lightning_ballast.strategy.layout import Layout
from lightning_ballast.strategy.shard import Gradients, Shard
from lightning_ballast.strategy.upstream import explain_failure
from lightning_ballast.strategy.usage import Impasse, Usage
from lightning_ballast.strategy.versions.of_lightning import mending_checkpoints
from lightning_ballast.strategy.wrapping import leaving_out

__all__ = [
    "Adapter",
    "Gradients",
    "Group",
    "Impasse",
    "Layout",
    "Shard",
    "Usage",
    "Wait",
    "adapter_for",
    "adapter_for_module",
    "check_strategy",
    "data_share",
    "explain_failure",
    "gather_batch",
    "group_of",
    "leaving_out",
    "make_contiguous",
    "mending_checkpoints",
    "refusing_scrambled_loads",
    "saves_folders",
]
