"""The releases that Ballast runs on. What differs between them stands here, in one module for each library."""

from lightning_ballast.strategy.versions.checks import importing, require, require_declared

__all__ = ["importing", "require", "require_declared"]
