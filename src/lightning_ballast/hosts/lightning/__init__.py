"""A Trainer as a host. `patches.py` lists every change that it makes to Lightning."""

from lightning_ballast.hosts.lightning.callback import LightningHooks
from lightning_ballast.hosts.lightning.host import TrainerHost
from lightning_ballast.hosts.lightning.setup import adapter_for

__all__ = ["LightningHooks", "TrainerHost", "adapter_for"]
