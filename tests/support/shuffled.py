"""A job with a real loader, augmentation, dropout, metrics and schedulers. Nothing here uses Ballast."""

import random
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler, get_worker_info
from torchmetrics import CatMetric, MeanAbsoluteError, MeanSquaredError, MetricCollection

from tests.support.models import Block, Sharding
from tests.support.regression import seeded

ROWS = 24


def sample(row):
    """Each of the three libraries adds noise to it."""
    noise = torch.tensor([torch.rand(()).item(), np.random.rand(), random.random(), 0, 0], dtype=torch.float32)
    return {"row": row, "x": torch.arange(5.0).add(row).sin() + noise, "noise": noise[:3]}


class Rows(Dataset):
    def __init__(self, rows=ROWS):
        self.rows, self.loaded = rows, []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.loaded.append(row)
        return sample(row)


class Stream(IterableDataset):
    """Each rank and worker reads its own rows."""

    def __init__(self, share, shares):
        self.share, self.shares = share, shares

    def own_rows(self):
        worker = get_worker_info()
        return range(ROWS)[self.share :: self.shares][worker.id if worker else 0 :: worker.num_workers if worker else 1]

    def __iter__(self):
        return map(sample, self.own_rows())


class StatefulStream(Stream):
    """Remembers its place, and shifts its rows in each epoch."""

    place = epochs = 0

    def __iter__(self):
        for row in self.own_rows()[self.place :]:
            self.place += 1
            yield sample(row + 100 * self.epochs)
        self.place, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"place": self.place, "epochs": np.int64(self.epochs)}

    def load_state_dict(self, state):
        self.place, self.epochs = state["place"], int(state["epochs"])


class Reshuffling(Sampler):
    """Shuffles its own list again and again, with a generator of its own, so each order depends on all before it."""

    def __init__(self):
        self.rows, self.generator = list(range(ROWS)), random.Random(5)

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.generator.shuffle(self.rows)
        return iter(self.rows)


class Buckets(Sampler):
    """Batches of one to three rows."""

    def __len__(self):
        return 12

    def __iter__(self):
        rows = iter(np.random.permutation(ROWS).tolist())
        return ([next(rows) for _ in range(1 + number % 3)] for number in range(12))


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(ROWS)


def stateful(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **options)


def hugging_face(share, shares):
    import datasets

    rows = datasets.Dataset.from_dict({"row": range(ROWS)[share::shares]}).to_iterable_dataset(2)
    return rows.map(lambda each: sample(each["row"]))


def shuffled(size, *_, rows=ROWS, **options):
    return DataLoader(Rows(rows), size, **{"shuffle": True} | options)


LOADERS = {
    "shuffled": shuffled,
    "sequential": partial(shuffled, shuffle=False),
    "workers": partial(shuffled, num_workers=2),
    "persistent-workers": partial(shuffled, num_workers=1, persistent_workers=True),
    "uneven": partial(shuffled, rows=22),
    "drop-last": partial(shuffled, rows=27, drop_last=True),
    "own-generator": lambda size, *_: shuffled(size, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda size, *_: DataLoader(Rows(), size, sampler=WeightedRandomSampler(range(1, ROWS + 1), ROWS)),
    "custom-sampler": lambda size, *_: DataLoader(Rows(), size, sampler=Reshuffling()),
    "batch-sampler": lambda *_: DataLoader(Rows(), batch_sampler=Buckets()),
    "endless-sampler": lambda size, *_: DataLoader(Rows(), size, sampler=Endless()),
    "two-loaders": lambda size, *_: {"long": shuffled(size), "short": shuffled(size, rows=8)},
    "torchdata": lambda size, *_: stateful(Rows(), size, shuffle=True),
}
STREAMS = {
    "stream": lambda size, *share: DataLoader(Stream(*share), size),
    "stream-with-workers": lambda size, *share: DataLoader(Stream(*share), size, num_workers=2),
    "stateful-dataset": lambda size, *share: DataLoader(StatefulStream(*share), size),
    "torchdata-stream": lambda size, *share: stateful(StatefulStream(*share), size),
    "torchdata-stream-with-workers": lambda size, *share: stateful(StatefulStream(*share), size, num_workers=2),
    "hugging-face": lambda size, *share: DataLoader(hugging_face(*share), size),
    "hugging-face-in-torchdata": lambda size, *share: stateful(hugging_face(*share), size),
    "stream-beside-a-short-loader": lambda size, *share: [DataLoader(Stream(*share), size), shuffled(size, rows=8)],
}


class Job(Sharding):
    """`history` has what each training batch held and drew, and `epochs` the metrics of each epoch."""

    def __init__(self, loader=shuffled, size=2, dropout=0.25, plateau=True, batch_norm=True):
        super().__init__()
        self.blocks = seeded(lambda: nn.Sequential(Block(), Block()))
        self.norm = nn.BatchNorm1d(5, affine=False) if batch_norm else nn.Identity()
        self.error = MeanSquaredError()
        self.both, self.rows = MetricCollection([MeanSquaredError(squared=False), MeanAbsoluteError()]), CatMetric()
        self.make_loader, self.size, self.dropout, self.plateau = loader, size, dropout, plateau
        self.history, self.epochs, self.scores = [], [], []

    def train_dataloader(self):
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return self.make_loader(self.size, share["rank"], share["num_replicas"])

    def forward(self, inputs):
        fsdp = getattr(self.trainer.strategy, "mixed_precision_config", None)
        dtype = getattr(fsdp, "param_dtype", None) or self.blocks[0].gain.dtype
        inputs = inputs.to(self.trainer.strategy.root_device, self.blocks[0].gain.dtype)
        normed = self.norm(inputs.repeat(2, 1))[: len(inputs)]
        return self.blocks(F.dropout(inputs + 0.1 * normed, self.dropout, self.training).to(dtype)).float()

    def training_step(self, batch, batch_idx):
        parts = [batch] if "row" in batch else list(batch.values()) if isinstance(batch, dict) else batch
        rows, inputs, noise = (torch.cat([part[key] for part in parts]) for key in ("row", "x", "noise"))
        outputs, targets = self(inputs), inputs.float().flip(1)
        drawn = (torch.rand(()).item(), np.random.rand(), random.random())
        place = {"step": self.global_step, "epoch": self.current_epoch, "batch": batch_idx}
        self.history.append(place | {"rows": rows.tolist(), "noise": noise.tolist(), "drawn": drawn})
        loss = F.mse_loss(outputs, targets)
        self.error.update(outputs.detach(), targets)
        self.both.update(outputs.detach(), targets)
        self.rows.update(rows)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(rows))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        logged = {name: self.trainer.callback_metrics[name].item() for name in ("error", "loss_epoch", "worst")}
        computed = {name: value.item() for name, value in self.both.compute().items()}
        self.epochs.append(
            {"epoch": self.current_epoch, "rows": sorted(self.rows.compute().tolist())} | logged | computed
        )
        self.both.reset()
        self.rows.reset()

    def validation_step(self, *_):
        output = self(torch.rand(2, 5) if self.dropout else torch.ones(2, 5)).sum().item()
        if not self.trainer.sanity_checking:
            self.scores.append((self.global_step, output))
        self.log("score", 1.0, batch_size=1, sync_dist=True)  # It never improves, so the plateau scheduler acts.

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        if self.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 7], 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
