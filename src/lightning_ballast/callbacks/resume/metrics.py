"""The running states of the model's torchmetrics."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_ballast import names
from lightning_ballast.devices import moved_to
from lightning_ballast.strategy.versions import require


@dataclass(frozen=True)
class _Prefix:
    """A list state as it was. It only grows until it is reset, so a copy at each step would make an epoch quadratic."""

    items: list[Any]
    length: int


class RunningMetrics:
    def __init__(self, module: nn.Module) -> None:
        found = {part: path for path, part in names.named_modules(module) if isinstance(part, Metric)}
        self._metrics: dict[str, Any] = {path: part for part, path in found.items()}
        for metric in self._metrics.values():
            require(metric, "_defaults", "_reductions", "_update_count", "_computed")

    def take(self, about_to_be_reset: Collection[int], *, whole: bool) -> dict[str, dict[str, Any]]:
        """A cheap copy, for `export`. It must be `whole` if a reset may come before the next one is taken."""
        return {
            path: {
                "updates": metric._update_count,
                "states": {key: _copy(getattr(metric, key), whole) for key in metric._defaults},
            }
            for path, metric in self._metrics.items()
            if metric._update_count and id(metric) not in about_to_be_reset
        }

    def restore(self, shares: list[dict[str, dict[str, Any]]], device: torch.device) -> None:
        """Gives each metric the sum of these earlier ranks' states."""
        for path, metric in self._metrics.items():
            metric.reset()
            if not (saved := [share[path] for share in shares if path in share]):
                continue
            metric._update_count = sum(each["updates"] for each in saved)
            for key, reduction in metric._reductions.items():
                values = [each["states"][key] for each in saved]
                if isinstance(values[0], list):
                    home = "cpu" if metric.compute_on_cpu else device
                    setattr(metric, key, [_moved(item, home) for value in values for item in value])
                else:
                    merged = values[0] if len(values) == 1 or reduction is None else reduction(torch.stack(values))
                    setattr(metric, key, moved_to(device, merged, copy=True))


def export(taken: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        path: {"updates": each["updates"], "states": {key: _exported(value) for key, value in each["states"].items()}}
        for path, each in taken.items()
    }


def _copy(value: Any, whole: bool) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return _Prefix(list(value) if whole else value, len(value))


def _exported(value: Any) -> Any:
    items: Iterable[Any] = value.items[: value.length] if isinstance(value, _Prefix) else ()
    return value.cpu() if isinstance(value, Tensor) else [_moved(item, "cpu") for item in items]


def _moved(item: Any, device: torch.device | str) -> Any:
    return moved_to(device, item.detach()) if isinstance(item, Tensor) else item
