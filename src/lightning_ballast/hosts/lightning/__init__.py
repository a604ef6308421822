"""A Trainer as a host. `patches.py` lists every change that it makes to Lightning, and `driver.py` runs it."""

from lightning_ballast.hosts.lightning.callback import LightningHooks
from lightning_ballast.hosts.lightning.setup import adapter_for

__all__ = ["LightningHooks", "adapter_for"]
