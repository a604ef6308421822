"""A model that gives each of the callbacks something to do."""

from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.support.faulty import FaultyNet
from tests.support.models import Block

STUDENT = "net.blocks.1"


class TaughtNet(FaultyNet):
    """Has a teacher for one block, and batches with a field to normalise. It trains as `FaultyNet` does."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.teacher = Block().requires_grad_(False)

    def train_dataloader(self):
        return DataLoader([{"x": float(number)} for number in range(self.batches)])

    def val_dataloader(self):
        return DataLoader([{"x": 0.0}])


def every_callback(*, freeze, rollback, posthoc):
    """`rollback` and `posthoc` are the keywords of those callbacks. Both averages have a decay of 0.5."""
    return [
        lb.EMA(0.5),
        lb.PostHocEMA(**posthoc),
        lb.EMATeacher(STUDENT, decay=lb.rules.ConstantDecay(0.5)),
        lb.GradientClip(),
        lb.LayerFreezer({"net.blocks.0": freeze}),
        lb.UnusedParameters(action="raise"),
        lb.NonFiniteGuard(),
        lb.SpikeRollback(**rollback),
        lb.StepTimer(2),
        lb.EmbeddingCache(STUDENT),
        lb.InputNormalizer({"x": "fit"}),
    ]
