"""Logs the size of each module's gradient, weights and update."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments
from lightning_ballast.core import Batch, Phases, Run, Step
from lightning_ballast.hosts import LightningHooks
from lightning_ballast.shardwise.gradients import squared_norms
from lightning_ballast.shardwise.transfer import BUCKET_ELEMENTS, place
from lightning_ballast.strategy import Gradients
from lightning_ballast.strategy.shard import is_plain

_KEY = "ballast/layer_stats"


class LayerStats(LightningHooks):
    """Logs each module's gradient norm, its weight norm, and the size of its update relative to its weights.

    The metrics are `layer_grad_norm/<module>`, `layer_weight_norm/<module>` and `layer_update_ratio/<module>`. They
    are those of the whole model under any sharding. The gradient is unscaled and not yet clipped, and the weights are
    those before the update. A frozen module has only its weight norm, and quantized weights are left out.

    Args:
        every_n_steps: The optimizer steps between two reports. The other steps cost nothing.
        depth: How many parts of a dotted name make a module. By default a name ends at its first number, as in
            "encoder.layers.3", or else at the module that holds the parameter.
    """

    def __init__(self, every_n_steps: arguments.Count = 100, depth: arguments.Count | None = None) -> None:
        self.every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, at_least=1)
        self.depth = None if depth is None else arguments.whole_number("depth", depth, at_least=1)

    @override
    def start(self, run: Run) -> Phases | None:
        return _Measuring(self, run) if run.host.trains else None


@dataclass
class _Report:
    """This rank's shares of the squared norms. Each tensor has one element for each parameter."""

    step: int
    weights: Tensor
    updates: Tensor
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """By optimizer, since one may be measured ahead of its own step."""
    stepped: dict[int, frozenset[str]] = field(default_factory=dict)
    """The names that train, for each optimizer that has had its step."""

    def packed(self) -> Tensor:
        gradients = sum((self.gradients[index] for index in self.stepped), torch.zeros_like(self.weights))
        return torch.cat([gradients, self.weights, self.updates])


class _Measuring(Phases):
    """Measures the steps of one run that are due, and logs their reports.

    An update is known only after its step's all-reduce, so a report travels in that of the next step. If no other
    callback makes one, the report has its own at once. A job that is killed between the two steps loses that report.
    """

    def __init__(self, stats: LayerStats, run: Run) -> None:
        self._host, self._adapter, self._group = run.host, run.adapter, run.adapter.group
        self._every, self._key = stats.every_n_steps, f"{_KEY}/{len(run.phases)}"
        self._shards = {name: shard for name, shard in run.adapter.weights.items() if _is_numeric(shard.read())}
        self._places = {name: index for index, name in enumerate(self._shards)}
        self._layouts = place(self._shards.values(), "sharded", self._group)
        self._modules: dict[str, list[str]] = {}
        for name in self._shards:
            self._modules.setdefault(_module_of(name, stats.depth), []).append(name)
        self._first_period = run.host.logged_step // self._every
        self._periods: dict[int, int] = {}
        """For each optimizer, the last interval in which it was measured. One may not step in every batch."""
        self._report: _Report | None = None
        self._waiting: _Report | None = None
        self._before: dict[str, Tensor] = {}
        self._joins_the_next_step = False

    @override
    def measure(self, step: Step) -> dict[str, Tensor]:
        if self._period() > self._periods.get(step.optimizer_index, self._first_period):
            self._report = self._report or self._new_report()
            self._report.gradients[step.optimizer_index] = squared_norms(step.gradients, self._places, self._group)
        return {self._key: self._waiting.packed()} if self._waiting is not None and step.leads else {}

    @override
    def before_update(self, step: Step) -> None:
        """Copies the weights to the host, since the device is at its fullest now."""
        if self._report is not None and step.optimizer_index in self._report.gradients:
            self._before = {name: self._own_part(name).to("cpu", copy=True) for name in self._trained_by(step)}

    @override
    def after_update(self, step: Step) -> None:
        if self._waiting is not None and self._key in step.vectors:
            self._send(self._waiting, step.vectors[self._key])
            self._waiting = None
        if (report := self._report) is not None and step.optimizer_index in report.gradients:
            self._periods[step.optimizer_index] = self._period()
            if step.correction is not None:
                report.gradients[step.optimizer_index] *= step.correction.square()
            self._joins_the_next_step = step.packed is not None and self._group.size > 1
            report.stepped[step.optimizer_index] = self._trained_by(step)
            report.updates += self._squared_updates()

    @override
    def end_batch(self, batch: Batch) -> None:
        report, self._report = self._report, None
        if report is not None and report.stepped:
            self._waiting = report
            if not self._joins_the_next_step:
                self.end_training()

    @override
    def end_training(self) -> None:
        if (report := self._waiting) is not None:
            self._waiting = None
            self._send(report, self._group.sum_(report.packed()))

    def _period(self) -> int:
        return (self._host.logged_step + 1) // self._every

    def _trained_by(self, step: Step) -> frozenset[str]:
        names = (step.names & self._shards.keys()) - self._adapter.updates.frozen
        return frozenset(name for name in names if self._shards[name].trainable)

    def _own_part(self, name: str) -> Tensor:
        """Returns this rank's part of a weight. Each element is in the part of just one rank."""
        shard, layout = self._shards[name], self._layouts[name]
        values = shard.read().detach()
        if not layout.counted:
            return values.new_empty(0)
        return layout.cut(values) if shard.layout.replicated else values

    def _new_report(self) -> _Report:
        weights = Gradients()
        for name in self._shards:
            weights.add(name, self._own_part(name), replicas=1)
        squares = squared_norms(weights, self._places, self._group)
        return _Report(self._host.logged_step, squares, torch.zeros_like(squares))

    def _squared_updates(self) -> Tensor:
        """Returns the squared norm of each update. It goes a bucket at a time, to spare the device's memory."""
        total, bucket, size = squared_norms(Gradients(), self._places, self._group), Gradients(), 0
        while self._before:
            name, before = self._before.popitem()
            now = self._own_part(name)
            bucket.add(name, now - before.to(now.device), replicas=1)
            size += now.numel()
            if size >= BUCKET_ELEMENTS or not self._before:
                total += squared_norms(bucket, self._places, self._group)
                bucket, size = Gradients(), 0
        return total

    def _send(self, report: _Report, totals: Tensor) -> None:
        rows, trained, metrics = totals.view(3, -1).tolist(), frozenset().union(*report.stepped.values()), {}
        for module, members in self._modules.items():
            gradient, weight, update = (math.sqrt(sum(row[self._places[name]] for name in members)) for row in rows)
            metrics[f"layer_weight_norm/{module}"] = weight
            if not trained.isdisjoint(members):
                metrics[f"layer_grad_norm/{module}"] = gradient
                if weight:
                    metrics[f"layer_update_ratio/{module}"] = update / weight
        self._host.log(metrics, report.step)


def _module_of(parameter: str, depth: int | None) -> str:
    """Returns the name under which a parameter is reported.

    >>> [_module_of("net.blocks.3.up.weight", depth) for depth in (None, 1, 9)], _module_of("scale", None)
    (['net.blocks.3', 'net', 'net.blocks.3.up'], 'scale')
    """
    parts = parameter.split(".")[:-1] or [parameter]
    depth = depth or next((index + 1 for index, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[:depth])


def _is_numeric(values: Tensor) -> bool:
    """Whether a norm of the values means anything. Those of a quantized weight are codes."""
    return is_plain(values) and (values.is_floating_point() or values.is_complex()) and values.element_size() > 1
