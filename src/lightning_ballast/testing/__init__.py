"""For your tests and ours: the update check, and the real engines on a laptop's CPU."""

from lightning_ballast.core.pickling import publish as _publish
from lightning_ballast.testing.engines import ENGINES, engine_trainer
from lightning_ballast.testing.update_check import (
    Reason,
    UpdateReport,
    assert_parameters_updated,
    check_parameters_updated,
)
from lightning_ballast.testing.workers import RankFailure, Workers

__all__ = [
    "ENGINES",
    "RankFailure",
    "Reason",
    "UpdateReport",
    "Workers",
    "assert_parameters_updated",
    "check_parameters_updated",
    "engine_trainer",
]

_publish(__name__)
