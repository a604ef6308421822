"""Incidents and metrics that do not wait for `log_every_n_steps`."""

import json
import math
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ballast import log
from lightning_ballast.errors import StorageError
from lightning_ballast.frameworks import is_a
from lightning_ballast.strategy import Group

INCIDENT_FILE = "ballast_incidents.jsonl"


def log_now(trainer: Trainer, metrics: Mapping[str, float], step: int | None = None) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=logger_step(trainer) if step is None else step)


def log_step(trainer: Trainer, metrics: Mapping[str, Tensor]) -> None:
    """As `LightningModule.log` would, which takes a millisecond for each, and repeats old values on a skipped step."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(metrics)
    if metrics and trainer.loggers and connector.should_update_logs:
        connector._logged_metrics.update(metrics)
        log_now(trainer, dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True)))


def logger_step(trainer: Trainer) -> int:
    """The step that Lightning gives its loggers. With several optimizers it is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def report_incident(
    trainer: Trainer,
    group: Group,
    kind: str,
    message: str,
    *,
    step: int,
    count: int,
    routine: bool = False,
    **details: Any,
) -> None:
    """To loguru, the Trainer's loggers and the incident file. Call it on all ranks."""
    (log.info if routine else log.warning)(message)
    log_now(trainer, {f"incidents/{kind}": float(count)})
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"time": now, "step": step, "kind": kind, "count": count, "message": message, **details}
    with group.failing_together():
        if group.rank == 0:
            _append(_log_folder(trainer), json.dumps(_without_nan(record), allow_nan=False))


def _log_folder(trainer: Trainer) -> str:
    """As `trainer.log_dir`, which is a collective, and None for some loggers."""
    logger: Any = trainer.logger
    folder = logger.log_dir if is_a(logger, "TensorBoardLogger", "CSVLogger") else logger and logger.save_dir
    return str(folder or trainer.default_root_dir)


def _append(folder: str, line: str) -> None:
    path = f"{folder.rstrip('/')}/{INCIDENT_FILE}"
    try:
        filesystem = get_filesystem(folder)
        filesystem.makedirs(folder, exist_ok=True)
        # A kill or a full disk may have cut the last line short, and that must not spoil this one.
        is_cut = filesystem.exists(path) and filesystem.size(path) and filesystem.cat_file(path, start=-1) != b"\n"
        with filesystem.open(path, "ab") as file:
            file.write(b"\n" * bool(is_cut) + line.encode() + b"\n")
    except OSError as error:
        raise StorageError(
            f"Cannot write the incident to {path}: {error.strerror or error}. "
            "Make room there, or give the Trainer another log folder."
        ) from None


def _without_nan(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
