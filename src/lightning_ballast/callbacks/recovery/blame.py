"""Finds the ranks, the batch and the modules behind a bad step, from what the step itself has left."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_ballast.core import Step
from lightning_ballast.core.phases import Fault
from lightning_ballast.rules.spikes import severity
from lightning_ballast.shardwise.gradients import squared_norms
from lightning_ballast.state.snapshot import Snapshot

_MOST_MODULES = 50
_SHARE_OF_THE_WORST = 0.25
"""Among many ranks, some are always above the limit for their mean. One at fault has this much of the worst excess."""
_SMALLEST_SHARE = 0.01
"""Of the squared norm. A module with less does not carry a spike."""
_BLOW_UP = 10
"""A weight has blown up if its largest value has grown by this factor. One that starts at zero must also exceed 1."""


def find_fault(
    step: Step, *, loss_limit: float = math.inf, usual_norm: float = math.inf, restore_point: Snapshot | None = None
) -> Fault:
    """Describes a bad step, and adds that to its batch's faults. Call it on all ranks, while the step is judged."""
    host, group = step.host, step.adapter.group
    parts = [(part.value.item(), part.epoch, part.batch) for part in step.loss_parts]
    now = (None, host.epoch, host.batch_index)
    own_loss = None if step.local_loss is None else step.local_loss.item()
    gathered = group.gather_objects((own_loss, max(parts, key=lambda part: severity(part[0]), default=now)))
    losses = [loss for loss, _ in gathered]
    ranks = _ranks_at_fault(losses, step.readings.loss, loss_limit)
    _, epoch, batch = max((gathered[rank][1] for rank in ranks), key=lambda part: severity(part[0]), default=now)
    squares, bad_gradients, bad_weights = _measure_parameters(step)
    blown_up = _blown_up(step, restore_point) if restore_point and not bad_weights else []
    modules = _once([*map(_module_of, blown_up), *_suspects(squares, bad_weights, usual_norm)])[:_MOST_MODULES]
    ranks = ranks if group.size > 1 else [0]
    fault = Fault(
        step.number, step.optimizer_index, step.readings.norm, epoch, batch, losses, ranks, modules, bad_gradients
    )
    step.batch.faults.append(fault)
    return fault


def _ranks_at_fault(losses: list[float | None], mean: float | None, limit: float) -> list[int]:
    worst = max(map(severity, losses))
    if worst == math.inf:
        return [rank for rank, loss in enumerate(losses) if severity(loss) == math.inf]
    if severity(mean) <= limit:
        return []
    return [rank for rank, loss in enumerate(losses) if severity(loss) - limit >= _SHARE_OF_THE_WORST * (worst - limit)]


def _measure_parameters(step: Step) -> tuple[dict[str, float], list[str], list[str]]:
    """Returns each squared gradient norm, and the names whose gradients and whose weights are not finite."""
    group, weights, gradients = step.adapter.group, step.adapter.weights, step.gradients
    places = {name: place for place, name in enumerate(weights)}
    table = torch.zeros((3, len(places)), dtype=group.statistics_dtype, device=group.device)
    table[0] = squared_norms(gradients, places, group)
    for name, gradient in zip(gradients.names, gradients.tensors, strict=True):
        if name in places and not step.readings.finite:
            table[1, places[name]] += _is_bad(gradient).to(table)
            table[2, places[name]] += _is_bad(weights[name].read()).to(table)
    squares, *flags = group.sum_(table).tolist()
    bad_gradients, bad_weights = ([name for name in places if row[places[name]]] for row in flags)
    return dict(zip(places, squares, strict=True)), bad_gradients, bad_weights


def _blown_up(step: Step, restore_point: Snapshot) -> list[str]:
    """Returns the weights that have grown far beyond the restore point's.

    The largest comes first. Behind a normalization, such a weight may have a small gradient.
    """
    group = step.adapter.group
    shards = {name: shard for name, shard in step.adapter.weights.items() if shard.trainable}
    earlier = {name: _peak(values) for name, values in restore_point.values_of("weight") if name in shards}
    own = [(earlier.get(name, -1), _peak(shard.read())) for name, shard in shards.items()]
    peaks = group.gather(torch.tensor(own, dtype=torch.float32, device=group.device)).amax(0).tolist()
    # A weight that has only just thawed is in no rank's share.
    grown = {
        name: now
        for name, (before, now) in zip(shards, peaks, strict=True)
        if before >= 0 and now > max(_BLOW_UP * before, 1)
    }
    return sorted(grown, key=grown.__getitem__, reverse=True)


def _peak(values: Tensor) -> float:
    return torch.linalg.vector_norm(values.data, math.inf).item() if values.numel() else 0


def _suspects(squares: dict[str, float], bad_weights: list[str], usual_norm: float) -> list[str]:
    """Returns the modules that may be at fault, with the likeliest first.

    Backward carries a bad gradient toward the input, so of the modules that have one, the last is likeliest. A weight
    that is not finite is likelier still. A module has too much if it alone exceeds the model's usual norm.
    """
    by_module: dict[str, float] = {}
    for name, square in squares.items():
        by_module[_module_of(name)] = by_module.get(_module_of(name), 0.0) + severity(square)
    total = sum(by_module.values())
    if total == math.inf:
        bad = [module for module, square in by_module.items() if square == math.inf]
        return _once([*map(_module_of, bad_weights), *reversed(bad)])
    excessive = [module for module, square in by_module.items() if square > usual_norm**2]
    if excessive[-1:] == [module for module, square in by_module.items() if square][-1:]:
        excessive = []  # The excess comes in with the loss, so its extent says nothing.
    large = [module for module, square in by_module.items() if square > min(usual_norm**2, _SMALLEST_SHARE * total)]
    largest_first = sorted(large or by_module, key=by_module.__getitem__, reverse=True)
    return _once([*reversed(excessive), *(module for module in largest_first if by_module[module])])


def _module_of(parameter: str) -> str:
    """Returns the module that holds it. A parameter of the root stands for itself."""
    return parameter.rpartition(".")[0] or parameter


def _once(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(modules))


def _is_bad(tensor: Tensor) -> Tensor:
    return ~tensor.isfinite().all()
