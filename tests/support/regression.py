"""A small regression job around any network and any optimizer, and its plain loop. Nothing here uses Ballast."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.models import Sharding, Unit

WIDTH = 8


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def batch(number, faults=None):
    """A fault is a factor on the inputs if it is NaN, so that the forward sees it, and otherwise on the targets."""
    inputs = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(number))
    targets, fault = inputs.flip(1).tanh(), (faults or {}).get(number, 1)
    return (inputs * fault, targets) if math.isnan(fault) else (inputs, targets * fault)


PROBE = batch(10**6)[0]


class Body(Unit):
    def __init__(self, make):
        super().__init__()
        self.net = seeded(make)

    def forward(self, inputs):
        return self.net(inputs)


class Regression(Sharding):
    """Every rank takes the whole batch, so that buffers are those of the plain loop too."""

    def __init__(self, make=mlp, optimizer=adamw, batches=8, faults=None):
        super().__init__(batches)
        self.body, self.make_optimizer, self.faults = Body(make), optimizer, faults

    def forward(self, inputs):
        return self.body(inputs.to(self.trainer.strategy.root_device, self.dtype))

    def loss(self):
        inputs, targets = batch(self.batch_number, self.faults)
        outputs = self(inputs).float()
        return F.mse_loss(outputs, targets.to(outputs.device))

    def training_step(self, *_):
        return self.loss()

    def probe(self):
        return self(PROBE)

    def configure_optimizers(self):
        return self.make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])


class PlainRun:
    """Its `model` has the names of a `Regression`, and its `average` of the parameters has a decay of 0.5."""

    def __init__(self, make=mlp, optimizer=adamw):
        self.model = nn.ModuleDict({"body": Body(make)})
        self.optimizer = optimizer([parameter for parameter in self.model.parameters() if parameter.requires_grad])
        self.average = {name: value.clone() for name, value in self.weights.items()}

    @property
    def weights(self):
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def backward(self, number):
        inputs, targets = batch(number)
        loss = F.mse_loss(self.model["body"](inputs), targets)
        loss.backward()
        return loss

    def train(self, numbers, before_step=lambda number: None):
        for number in numbers:
            self.model.zero_grad()
            self.backward(number)
            before_step(number)
            self.optimizer.step()
            self.update_average()
        return self

    def update_average(self):
        self.average = {
            name: self.average[name].lerp(value, 0.5) if parameter.requires_grad else value
            for (name, value), parameter in zip(self.weights.items(), self.model.parameters(), strict=True)
        }


class Momentum(torch.optim.Optimizer):
    """Takes a missing gradient for zero, as the reference Muon does, and counts its steps in three places."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        with torch.enable_grad():
            loss = closure and closure()
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"]:
                velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
                velocity.mul_(0.9).add_(0 if parameter.grad is None else parameter.grad)
                parameter.sub_(velocity, alpha=group["lr"] * min(group["count"] / 4, 1))
        return loss
