"""A job with layer-wise rates, and what the plain loop makes of it."""

from functools import partial

import torch

import lightning_ballast as lb
from tests.support import plain_tuning
from tests.support.faulty import FaultyNet

TOP, BOTTOM = "net.blocks.1", "net.blocks.0"


def layerwise_sgd(model):
    groups = lb.layerwise_groups(model, "net.blocks.*", lr=0.04, decay=0.5, no_weight_decay="*.bias")
    return torch.optim.SGD(groups, momentum=0.5, weight_decay=0.1)


def rate(name, step):
    return 0.01 if name.startswith(BOTTOM) else 0.02 if name.startswith(TOP) else 0.04


train = partial(plain_tuning.train, rate=rate)


def until(top, bottom):
    """The blocks are frozen before these steps."""
    return lambda step: [TOP] * (step < top) + [BOTTOM] * (step < bottom)


class Tuned(FaultyNet):
    """After step n it logs `scores[n - 1]`, less one on rank 0 and plus one on rank 1 in every other step."""

    def __init__(self, batches, scores=None, **options):
        super().__init__(batches, **options)
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.probe()
        if self.scores:
            spread = (2 * self.global_rank - 1) * (self.trainer.world_size == 2) * (self.global_step % 2)
            self.log("score", float(self.scores[self.global_step - 1] + spread), batch_size=1)

    def configure_optimizers(self):
        return layerwise_sgd(self)
