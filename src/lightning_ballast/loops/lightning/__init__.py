"""A Trainer as a host. Every patch of Lightning's, and every private name of its, stands in this folder."""

from lightning_ballast.loops.lightning.adapters import adapter_for
from lightning_ballast.loops.lightning.hooks import LightningHooks
from lightning_ballast.loops.lightning.host import TrainerHost

__all__ = ["LightningHooks", "TrainerHost", "adapter_for"]
