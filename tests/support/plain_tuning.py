"""The plain loop with thaws, a rate for each parameter, and AdaGC. It shares no code with Ballast."""

import torch
from torch.nn import functional as F

from tests.support.models import Network, global_batch
from tests.support.plain_recovery import _freeze


class AdaGC:
    """A tensor's steps without a gradient do not count."""

    def __init__(self, warmup, factor=1.05, beta=0.98, limit=1.0):
        self.warmup, self.factor, self.beta, self.limit = warmup, factor, beta, limit
        self.gamma, self.seen, self.clipped = {}, {}, []

    def __call__(self, named_parameters):
        gradients = {name: parameter.grad for name, parameter in named_parameters if parameter.grad is not None}
        norms = {name: gradient.double().norm().item() for name, gradient in gradients.items()}
        whole = sum(norm**2 for norm in norms.values()) ** 0.5
        self.clipped.append(0)
        for name, norm in norms.items():
            if norm == 0:
                continue
            self.seen[name] = self.seen.get(name, 0) + 1
            if self.seen[name] <= self.warmup:
                scale = min(1, self.limit / (whole + 1e-6))
                self.gamma[name] = min(self.gamma.get(name, float("inf")), scale * norm)
            else:
                scale = min(1, self.factor * self.gamma[name] / norm)
                self.gamma[name] = self.beta * self.gamma[name] + (1 - self.beta) * scale * norm
            gradients[name].mul_(scale)
            self.clipped[-1] += scale < 1


@torch.enable_grad()
def train(steps, *, frozen=lambda step: (), rate=lambda name, step: 0.01, warmup=0, clip=None, accumulate=1):
    """Runs the given steps with SGD, and returns the weights. A rollback is a run that leaves some steps out."""
    model = torch.nn.ModuleDict({"net": Network()})
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [{"params": [each], "weight_decay": 0 if name.endswith("bias") else 0.1} for name, each in named]
    optimizer, since_thaw = torch.optim.SGD(groups, momentum=0.5), {}
    for step in steps:
        _freeze(model, frozen(step), eval_mode=True)
        optimizer.zero_grad()
        for number in range(step * accumulate, (step + 1) * accumulate):
            inputs, targets, weight = global_batch(number)
            (weight * F.cross_entropy(model["net"](inputs), targets) / accumulate).backward()
        if clip is not None:
            clip(named)
        for group, (name, parameter) in zip(optimizer.param_groups, named, strict=True):
            since_thaw[name] = since_thaw.get(name, warmup) + 1 if parameter.requires_grad else 0
            group["lr"] = rate(name, step) * (min(1, since_thaw[name] / warmup) if warmup else 1)
        optimizer.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
