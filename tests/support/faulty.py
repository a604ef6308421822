"""Models that go wrong on one rank, and models with branches."""

import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import Block, Net, Ramp, Sharding, Unit, Vector

NAN, SPIKE = math.nan, 1e4


class Faults:
    """`faults` maps a batch's number to a factor on the last rank's loss."""

    def __init__(self, *args, faults=None, **options):
        super().__init__(*args, **options)
        self.faults = faults or {}

    def factor(self):
        is_last = self.trainer.global_rank == self.trainer.world_size - 1
        return self.faults.get(self.batch_number, 1) if is_last else 1


class FaultyNet(Faults, Net):
    def training_step(self, batch, batch_idx):
        return self.loss() * self.factor()


class FaultyRamp(Faults, Ramp):
    """The loss is 1, whatever the weights, so that a fault alone moves it."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return (loss - loss.detach() + 1) * self.factor()


class Backbone(Sharding):
    """The backbone's gradient is 1 on rank 0 and 3 on rank 1, and SGD's rate is 0.1."""

    def __init__(self, batches=4, one_unit=False):
        super().__init__(batches)
        self.backbone, self.head = (nn.ParameterList([torch.zeros(3)]) if one_unit else Vector(3) for _ in range(2))

    def forward(self):
        one = torch.ones((), device=self.trainer.strategy.root_device)
        return [
            part[0] * one if isinstance(part, nn.ParameterList) else part(one) for part in (self.backbone, self.head)
        ]

    def training_step(self, batch, batch_idx):
        backbone, head = self()
        share = self.trainer.distributed_sampler_kwargs if self.trainer.world_size > 1 else {"num_replicas": 1}
        return (2 if share["num_replicas"] == 1 else 1 + 2 * share["rank"]) * backbone.sum() + head.sum()

    def probe(self):
        return self()[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Experts(Unit):
    def __init__(self):
        super().__init__()
        self.shared = nn.Parameter(torch.ones(5))
        self.e0, self.e1, self.e2 = (nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, chosen, run_all):
        """ZeRO-3 gathers for each call, so there all ranks must make the same ones."""
        outputs = {i: getattr(self, f"e{i}")(x) for i in (range(3) if run_all else chosen)}
        return self.shared * x + sum(outputs[i] for i in chosen)


def all_experts(rank, batch):
    return (0, 1, 2)


class Branching(Sharding):
    """`route(rank, batch)` chooses the experts. With `reentrant` True or False, the middle is checkpointed."""

    def __init__(self, route=all_experts, batches=3, reentrant=None, run_all=True, manual=False):
        super().__init__(batches)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.first, self.experts, self.last = Block(), Experts(), Block()
        self.route, self.reentrant, self.run_all = route, reentrant, run_all
        self.automatic_optimization = not manual

    def loss(self, rank, batch, device="cpu"):
        x = self.first(torch.randn(4, 5, generator=torch.Generator().manual_seed(10 * batch + rank)).to(device))
        arguments = x, self.route(rank, batch), self.run_all
        if self.reentrant is None:
            return self.last(self.experts(*arguments)).square().mean()
        return self.last(checkpoint(self.experts, *arguments, use_reentrant=self.reentrant)).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.trainer.global_rank, self.batch_number, self.trainer.strategy.root_device)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def val_dataloader(self):
        return []

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)
