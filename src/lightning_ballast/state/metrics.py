"""The running states of torchmetrics, for a skipped step and for a resume."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.devices import moved_to
from lightning_ballast.state.parts import Tally
from lightning_ballast.strategy.large_buffers import is_large, write_stamp
from lightning_ballast.strategy.shard import is_plain
from lightning_ballast.strategy.versions import require

_MODULES_OWN = frozenset(vars(nn.Module()))
_SHORT_LIST = 64
_MOST_MEMBERS = 1000
"""A longer list or dict holds data, and is not searched for metrics."""


@dataclass(frozen=True)
class _Prefix:
    """A long list state as it was. A copy at each step would make an epoch quadratic, and the list only grows."""

    length: int


@dataclass(frozen=True)
class MetricMark:
    """A metric at one moment."""

    attributes: dict[str, Any]
    """Beside the states, a metric may keep a count, a cached result or a place in a window."""
    states: dict[str, Tensor | list[Any] | _Prefix]


class MetricState(Tally):
    """One metric, wherever it is updated from."""

    def __init__(self, metric: Metric) -> None:
        require(metric, "_defaults", "_reductions", "_update_count", "_computed")
        self.metric: Any = metric
        self._copies: dict[str, tuple[object, Tensor]] = {}
        """The last copy of each tensor. A metric that training does not update is copied only once."""

    @override
    def progress(self) -> int:
        return self.metric._update_count

    @override
    def mark(self, *, whole: bool = False) -> MetricMark:
        """It must be `whole` if it is to outlast a reset."""
        metric, attributes = self.metric, dict(vars(self.metric))
        states: dict[str, Tensor | list[Any] | _Prefix] = {}
        for key in metric._defaults:
            attributes.pop(key, None)
            value = getattr(metric, key)
            if isinstance(value, Tensor):
                states[key] = self._copy_of(key, value)
            elif isinstance(value, list):
                states[key] = list(value) if whole or len(value) <= _SHORT_LIST else _Prefix(len(value))
            else:
                states[key] = value
        return MetricMark(attributes, states)

    @override
    def rewind(self, mark: MetricMark) -> None:
        metric, states = self.metric, self.states_at(mark)
        if metric._update_count < mark.attributes["_update_count"]:
            metric.reset()  # The module has reset it since. To undo that would join two of its periods.
            return
        vars(metric).update({key: value for key, value in mark.attributes.items() if key not in _MODULES_OWN})
        for key, value in states.items():
            # A new object, since the metrics of a collection share theirs, and an update may write in place.
            setattr(metric, key, value.clone() if isinstance(value, Tensor) else copy.copy(value))

    def states_at(self, mark: MetricMark) -> dict[str, Any]:
        """A call of the metric puts a copy in the place of each list, so a prefix is cut from the present one."""
        return {
            key: getattr(self.metric, key)[: value.length] if isinstance(value, _Prefix) else value
            for key, value in mark.states.items()
        }

    def _copy_of(self, key: str, value: Tensor) -> Tensor:
        updates, default = self.metric._update_count, self.metric._defaults[key]
        stamp = updates, write_stamp(value) if type(value) is Tensor and is_plain(value) else object()
        if key not in self._copies or self._copies[key][0] != stamp:
            self._copies.pop(key, None)
            # The matrices of a validation metric can be large, and between validations they hold their defaults.
            is_blank = not updates and is_plain(value) and is_large(value) and _are_equal(value, default)
            self._copies[key] = stamp, default if is_blank else value.detach().clone()
        return self._copies[key][1]


class _Grouping(Tally):
    """Which metrics of a collection share their states. It finds that out from its first batch, which may be bad."""

    def __init__(self, collection: MetricCollection) -> None:
        require(collection, "_groups", "_groups_checked")
        self._collection: Any = collection

    @override
    def progress(self) -> bool:
        return self._collection._groups_checked

    @override
    def mark(self) -> Any:
        return None if self._collection._groups_checked else copy.deepcopy(self._collection._groups)

    @override
    def rewind(self, mark: Any) -> None:
        if mark is not None:
            self._collection._groups, self._collection._groups_checked = copy.deepcopy(mark), False


def find_metrics(module: nn.Module, holders: Iterable[object] = ()) -> dict[int, Tally]:
    """The metrics, by id, among a model's submodules, in their plain lists and dicts, and in those of the `holders`."""
    parts = [part for _, part in names.named_modules(module)]
    for value in [value for owner in (*parts, *holders) for value in _held_by(owner)]:
        if issubclass(type(value), Metric | MetricCollection):  # `isinstance` raises for a dead `weakref.proxy`.
            parts += [part for _, part in names.named_modules(cast(nn.Module, value))]
    return {
        id(part): MetricState(part) if isinstance(part, Metric) else _Grouping(part)
        for part in parts
        if isinstance(part, Metric | MetricCollection)
    }


class RunningMetrics:
    """A model's metrics by name, as a checkpoint holds them."""

    def __init__(self, module: nn.Module, beside_it: Mapping[str, object]) -> None:
        """It also covers those among the objects `beside_it`."""
        others = {f"state[{name!r}].": each for name, each in beside_it.items() if isinstance(each, nn.Module)}
        found = {
            id(part): (prefix + path, part)
            for prefix, root in (others | {"": module}).items()
            for path, part in names.named_modules(root)
            if isinstance(part, Metric)
        }
        self._states = {path: MetricState(part) for path, part in found.values()}

    def take(self, about_to_be_reset: Collection[int], *, whole: bool) -> dict[str, MetricMark]:
        """A cheap copy, for `export`. It must be `whole` if a reset may come before the next one is taken."""
        return {
            path: state.mark(whole=whole)
            for path, state in self._states.items()
            if state.progress() and id(state.metric) not in about_to_be_reset
        }

    def export(self, taken: Mapping[str, MetricMark]) -> dict[str, dict[str, Any]]:
        return {
            path: {
                "updates": mark.attributes["_update_count"],
                "states": {key: _on_host(value) for key, value in self._states[path].states_at(mark).items()},
            }
            for path, mark in taken.items()
        }

    def restore(self, shares: list[dict[str, dict[str, Any]]], device: torch.device) -> None:
        """Gives each metric the sum of these earlier ranks' states."""
        for path, state in self._states.items():
            (metric := state.metric).reset()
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


def _held_by(owner: object) -> Iterator[object]:
    attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    for key, value in attributes.items():
        if key in _MODULES_OWN:
            continue
        yield value
        if issubclass(type(value), dict | list | tuple) and len(value) <= _MOST_MEMBERS:
            yield from value.values() if isinstance(value, dict) else value


def _are_equal(value: Tensor, default: Any) -> bool:
    is_alike = is_plain(default) and (default.dtype, default.device) == (value.dtype, value.device)
    return is_alike and torch.equal(value, default)


def _on_host(value: Any) -> Any:
    return [_moved(item, "cpu") for item in value] if isinstance(value, list) else _moved(value, "cpu")


def _moved(item: Any, device: torch.device | str) -> Any:
    return moved_to(device, item.detach()) if isinstance(item, Tensor) else item
