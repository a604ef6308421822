"""A model that gives each of the callbacks something to do."""

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import lightning_ballast as lb
from tests.support.faulty import FaultyNet
from tests.support.models import VOCABULARY, Block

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


class Texts(Dataset):
    """The last token of each is random."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        tokens = torch.tensor([row, 3 * row, 5 * row + 1, torch.randint(VOCABULARY, ())]) % VOCABULARY
        return {"x": float(row), "tokens": tokens}


class ShuffledNet(TaughtNet):
    """Reads shuffled and augmented samples through a worker, and has dropout. `batches` is an epoch on two ranks."""

    def train_dataloader(self):
        return DataLoader(Texts(4 * self.batches), 2, shuffle=True, num_workers=1)

    def training_step(self, batch, batch_idx):
        tokens = batch["tokens"].flatten()
        logits = F.dropout(self(tokens).float(), 0.1)
        return F.cross_entropy(logits, tokens.roll(1).to(logits.device)) * self.factor()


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
