"""A channels_last model of any depth, and its average in a plain loop. Nothing here uses Ballast."""

import torch
from torch import nn

from tests.support.models import Sharding


class Convolutions(Sharding):
    def __init__(self, depth=2, batches=4, normalised=False):
        super().__init__(batches)
        self.sharded = True  # Under tensor parallelism, `engine_trainer` splits the head.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(depth)))
            self.layers.extend(nn.BatchNorm2d(4) for _ in range(depth * normalised))
            self.head = nn.Linear(3, 2)
        self.to(memory_format=torch.channels_last)

    def training_step(self, batch, batch_idx):
        images = torch.linspace(-1, 1, 36).view(1, 4, 3, 3).to(self.layers[0].weight)
        return (self.head(self.layers(images)).float() - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


@torch.enable_grad()
def plain_average(steps):
    """With a decay of 0.5."""
    model = Convolutions()
    optimizer = model.configure_optimizers()
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for step in range(steps):
        optimizer.zero_grad()
        model.training_step(step, step).backward()
        optimizer.step()
        average = {name: (average[name] + parameter.detach()) / 2 for name, parameter in model.named_parameters()}
    return average
