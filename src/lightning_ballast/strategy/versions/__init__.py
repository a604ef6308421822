"""The releases that Ballast runs on. What differs between them stands in one module for each library.

Lightning's is `loops/lightning/versions.py`, since this layer never sees a Trainer.
"""

from lightning_ballast.strategy.versions.checks import importing, require, require_declared

__all__ = ["importing", "require", "require_declared"]
