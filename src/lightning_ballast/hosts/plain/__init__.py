"""The user's own loop as a host, with or without Lightning Fabric."""

from lightning_ballast.hosts.plain.loop import Loop

__all__ = ["Loop"]
