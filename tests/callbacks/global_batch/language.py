"""A tiny causal model on padded text, and the plain loop on whole global batches that it must equal."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.support.models import VOCABULARY, Block, Sharding
from tests.support.running import assert_close, fit, from_all_ranks, full_weights

SIZE, LENGTH, IGNORED = 12, 7, -100
SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.01}
"""Adam would hide a wrong scale."""


def texts(count, empty=()):
    """Each has from 1 to 6 labels that count, or none if it is among the `empty`."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    rows = [{"id": id_, "tokens": row, "labels": row.clone()} for id_, row in enumerate(tokens)]
    for id_, row in enumerate(rows):
        row["labels"][1 if id_ in empty else 2 + id_ * id_ % 11 % 6 :] = IGNORED
    return rows


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=IGNORED)


def masked_mean(logits, labels):
    """Unlike torch's, its gradient is NaN too where no label counts."""
    mask = labels != IGNORED
    return (F.cross_entropy(logits, labels.clamp(min=0), reduction="none") * mask).sum() / mask.sum()


def normalized_mask(logits, labels):
    mask = labels != IGNORED
    return (F.cross_entropy(logits, labels.clamp(min=0), reduction="none") * (mask / mask.sum())).sum()


def mean_of_samples(logits, labels):
    return F.cross_entropy(logits, labels.clamp(min=0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 5), Block(), Block(), nn.Linear(5, VOCABULARY))


def loss_of(net, batch, mean):
    return mean(net(batch["tokens"])[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())


def optimizer_of(net):
    return torch.optim.SGD(net.parameters(), **SGD)


class Language(Sharding):
    """`faults` maps a sample's id to a factor on the loss of its batch."""

    def __init__(self, rows, batch_size=2, mean=masked_mean, faults=(), **loading):
        super().__init__()
        self.net, self.rows, self.mean, self.faults = network(), rows, mean, dict(faults)
        self.batch_size, self.loading, self.batches = batch_size, loading, {}

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, **self.loading)

    def on_before_batch_transfer(self, batch, _):
        self.batches.setdefault((self.current_epoch, self.global_step), []).extend(batch["id"].tolist())
        return batch

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, batch, _):
        loss = loss_of(self, batch, self.mean)
        for id_, factor in self.faults.items():
            loss = loss * torch.where((batch["id"] == id_).any(), factor, 1.0)
        return loss

    def configure_optimizers(self):
        self.accumulation_at_first = self.trainer.accumulate_grad_batches
        return optimizer_of(self.net)


def train(engine, model, callbacks, **options):
    return fit(engine, model, callbacks, **{"use_distributed_sampler": True, "limit_val_batches": 0} | options)


def steps_of(*models):
    """The samples of each step on all ranks, less those that its epoch has had before."""
    merged, seen, steps = {}, set(), []
    for batches in (each for model in models for each in from_all_ranks(model.batches)):
        for place, ids in batches.items():
            merged.setdefault(place, set()).update(ids)
    for (epoch, _), ids in sorted(merged.items()):
        steps.append(sorted(id_ for id_ in ids if (epoch, id_) not in seen))
        seen |= {(epoch, id_) for id_ in ids}
    return steps


class Plain:
    """Trains on each step's samples as one batch, and passes over a step with no finite loss."""

    def __init__(self, rows, steps, mean=cross_entropy, max_norm=None, max_value=None):
        net, self.losses, self.norms = network(), [], []
        optimizer = optimizer_of(net)
        for ids in steps:
            loss = loss_of(net, torch.utils.data.default_collate([rows[id_] for id_ in ids]), mean)
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                self.losses.append(loss.item())
                self.norms.append(nn.utils.clip_grad_norm_(net.parameters(), max_norm or torch.inf).item())
                if max_value:
                    nn.utils.clip_grad_value_(net.parameters(), max_value)
                optimizer.step()
        self.weights = {f"net.{name}": each.detach() for name, each in net.named_parameters()}

    def check(self, trainer, tolerance=1e-5):
        assert_close(full_weights(trainer), self.weights, tolerance)
