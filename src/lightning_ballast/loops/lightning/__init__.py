"""A Trainer as a host. `patches.py` lists every change that it makes to Lightning."""

from lightning_ballast.loops.lightning.adapters import adapter_for
from lightning_ballast.loops.lightning.hooks import LightningHooks
from lightning_ballast.loops.lightning.host import TrainerHost

__all__ = ["LightningHooks", "TrainerHost", "adapter_for"]
