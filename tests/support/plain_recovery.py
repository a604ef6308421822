"""The plain loop with freezing, skipping and rolling back. It shares no code with Ballast."""

import copy
import statistics

import torch
from torch.nn import functional as F

from tests.support.models import Network, global_batch, make_optimizer
from tests.support.plain import Outcome, _followed


@torch.enable_grad()
def train(
    steps,
    *,
    optimizer="adamw",
    frozen=lambda step: (),
    skipped=(),
    rolled_back=(),
    snapshot_every=2,
    confirm_steps=1,
    resumed_at=None,
    clip=False,
    eval_mode=True,
    accumulate=1,
):
    """`frozen` gives the modules and parameters of a step. The EMA has a decay of 0.5, and clipping is adaptive."""
    model = torch.nn.ModuleDict({"net": Network()})
    optimizer = make_optimizer(optimizer, model)
    now = {"average": {name: t.detach().clone() for name, t in _followed(model).items()}, "norms": [1.0], "applied": 0}

    def snapshot():
        return copy.deepcopy((model.state_dict(), optimizer.state_dict(), now))

    good, pending, healthy = snapshot(), None, 0
    for step in range(steps):
        if step == resumed_at:
            good, pending = snapshot(), None
        if step in rolled_back:
            weights, moments, now = copy.deepcopy(good)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
            pending = None
        if step in rolled_back or step in skipped:
            continue
        _freeze(model, frozen(step), eval_mode)
        optimizer.zero_grad()
        for number in range(step * accumulate, (step + 1) * accumulate):
            inputs, targets, weight = global_batch(number)
            (weight * F.cross_entropy(model["net"](inputs), targets) / accumulate).backward()
        if clip:
            limit = 1.5 * statistics.fmean(now["norms"]) + 2 * statistics.pstdev(now["norms"])
            now["norms"].append(min(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item(), limit))
        optimizer.step()
        for name, tensor in _followed(model).items():
            now["average"][name] += 0.5 * (tensor.detach() - now["average"][name])
        now["applied"] += 1
        healthy += 1
        if pending and healthy >= confirm_steps:
            good, pending = pending, None
        if now["applied"] % snapshot_every == 0 and not pending:
            good, pending, healthy = (good, snapshot(), 0) if confirm_steps else (snapshot(), None, 0)
    return Outcome(model, now["average"], now["norms"])


def _freeze(model, names, eval_mode):
    model.train().requires_grad_(True)
    model["net"].tokens.shift.requires_grad_(False)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in names:
        if name in parameters:
            parameters[name].requires_grad_(False)
        else:
            model.get_submodule(name).requires_grad_(False).train(not eval_mode)
