"""The real engines on a laptop's CPU, for your tests and ours."""

from lightning_ballast.testing.engines import ENGINES, engine_trainer
from lightning_ballast.testing.workers import RankFailure, Workers

__all__ = ["ENGINES", "RankFailure", "Workers", "engine_trainer"]
