"""The plain single-process loop that every engine must equal. It shares no code with Ballast."""

import copy
import math
import statistics
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional as F

from tests.support.models import VOCABULARY, Network, global_batch, make_optimizer


def fixed(limit):
    return lambda norm: limit


def adaptive(mean_factor=1.5, std_factor=2.0, window=3000, initial=1.0):
    history = [initial]

    def threshold(norm):
        recent = history[-window:]
        limit = mean_factor * statistics.fmean(recent) + std_factor * statistics.pstdev(recent)
        history.append(min(norm, limit))
        return limit

    return threshold


def percentile(p, window):
    history = []

    def threshold(norm):
        history.append(norm)
        return float(np.percentile(history[-window:], p))

    return threshold


def zscore(warmup=25, cap=math.inf):
    first, running = [], {}

    def threshold(norm):
        if len(first) < warmup:
            first.append(norm)
            running.update(in_a_row=0, mean=statistics.fmean(first), variance=statistics.pvariance(first))
            return cap
        std = math.sqrt(running["variance"])
        z = (norm - running["mean"]) / (std + 1e-6)
        limit = running["mean"] + 2.5**2 * std / z if z > 2.5 else math.inf
        value = min(norm, limit)
        running["mean"] = 0.97 * running["mean"] + 0.03 * value
        running["variance"] = 0.97 * running["variance"] + 0.03 * (value - running["mean"]) ** 2
        running["in_a_row"] = running["in_a_row"] + 1 if z > 2.5 else 0
        if running["in_a_row"] == 25:
            first.clear()
        return min(limit, cap)

    return threshold


@dataclass
class Outcome:
    model: torch.nn.Module
    average: dict
    norms: list = field(default_factory=list)
    thresholds: list = field(default_factory=list)
    clipped: list = field(default_factory=list)

    @property
    def weights(self):
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def output(self, averaged):
        model = copy.deepcopy(self.model).eval()
        with torch.no_grad():
            for name, tensor in _followed(model).items() if averaged else ():
                tensor.copy_(self.average[name])
            return model["net"](torch.arange(VOCABULARY))


@torch.enable_grad()
def train(
    steps,
    *,
    optimizer="adamw",
    decay=lambda steps_before: 0.5,
    every=1,
    start=0,
    threshold=None,
    max_value=None,
    accumulate=1,
):
    model = torch.nn.ModuleDict({"net": Network()})
    optimizer = make_optimizer(optimizer, model)
    outcome = Outcome(model, {})
    for step in range(steps):
        if step == start:
            outcome.average = {name: tensor.detach().double().clone() for name, tensor in _followed(model).items()}
        optimizer.zero_grad()
        for number in range(step * accumulate, (step + 1) * accumulate):
            inputs, targets, weight = global_batch(number)
            (weight * F.cross_entropy(model["net"](inputs), targets) / accumulate).backward()
        _clip(outcome, threshold, max_value)
        optimizer.step()
        if step >= start and (step - start + 1) % every == 0:
            kept = decay(step - start) ** every
            for name, tensor in _followed(model).items():
                outcome.average[name] += (1 - kept) * (tensor.detach() - outcome.average[name])
    return outcome


def _clip(outcome, threshold, max_value):
    parameters = [parameter for parameter in outcome.model.parameters() if parameter.grad is not None]
    flat = torch.cat([parameter.grad.flatten() for parameter in parameters]).double()
    outcome.norms.append(norm := flat.norm().item())
    if threshold is not None:
        outcome.thresholds.append(limit := threshold(norm))
        outcome.clipped.append(norm + 1e-6 > limit)
        torch.nn.utils.clip_grad_norm_(parameters, limit)
    if max_value is not None:
        outcome.clipped.append(flat.abs().max().item() > max_value)
        torch.nn.utils.clip_grad_value_(parameters, max_value)


def _followed(model):
    trained = {name: parameter for name, parameter in model.named_parameters() if name != "net.tokens.shift"}
    return trained | {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
