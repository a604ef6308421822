"""Checks the two rules on any loader: a whole run sees what stock Lightning gives, and a resume loses no sample."""

import random
from collections import Counter
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule

import lightning_ballast as lb
from tests.support.running import at, fit, from_all_ranks, incidents, logged_messages


class Seen(NamedTuple):
    epoch: int
    rows: list
    noise: list


class Reader(LightningModule):
    """It notes each batch, which is a dict with a `row` and perhaps some `noise`. `make` gets the module."""

    def __init__(self, make):
        super().__init__()
        self.weight, self.make = torch.nn.Parameter(torch.ones(())), make
        self.seen, self.validations, self.messages = [], [], []

    def train_dataloader(self):
        return self.make(self)

    def val_dataloader(self):
        return [0]

    def training_step(self, batch, _):
        rows, noise = (torch.as_tensor(batch.get(key, [])).flatten().tolist() for key in ("row", "noise"))
        self.seen.append(Seen(self.current_epoch, rows, noise))
        return self.weight.square()

    def validation_step(self, *_):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def read(engine, make, *callbacks, ckpt_path=None, kind=Reader, **options):
    torch.manual_seed(0)
    random.seed(0)
    model, options = kind(make), {"max_epochs": 2, "use_distributed_sampler": True} | options
    with logged_messages() as model.messages:
        fit(engine, model, callbacks, ckpt_path=ckpt_path, **options)
    return model


def saving_after(batches, folder):
    """It saves when the module has seen one of these numbers of batches, and names the file by that."""

    def save(trainer, module):
        if len(module.seen) in batches:
            trainer.save_checkpoint(folder / f"{len(module.seen)}.ckpt")

    return at("on_train_batch_end", save)


def rows_by_epoch(seen):
    """How often all ranks together have had each row."""
    epochs = {}
    for batch in (batch for own in from_all_ranks(seen) for batch in own):
        epochs.setdefault(batch.epoch, Counter()).update(batch.rows)
    return epochs


def assert_like_stock(model, stock, *, has_the_same_rows=True):
    """A shuffle decides which rows are dropped or repeated, so there only the numbers can agree."""
    assert model.validations == stock.validations
    ours, theirs = (sorted((batch.epoch, len(batch.rows)) for batch in each.seen) for each in (model, stock))
    assert ours == theirs
    ours, theirs = rows_by_epoch(model.seen), rows_by_epoch(stock.seen)
    if has_the_same_rows:
        assert ours == theirs
    assert [sorted(each.values()) for each in ours.values()] == [sorted(each.values()) for each in theirs.values()]


def resume(engine, make, folder, stop, *, strict=True, **options):
    """The resumed run, and the messages of its incidents."""
    from_all_ranks(None)  # Rank 0 has written by now.
    logs, before = folder / "logs", len(incidents(folder / "logs"))
    callback, path = lb.ExactResume(strict=strict), folder / f"{stop}.ckpt"
    model = read(engine, make, callback, ckpt_path=path, default_root_dir=logs, **options)
    found = incidents(logs)[before:]
    assert {each["kind"] for each in found} <= {"data_restarted"}
    return model, [each["message"] for each in found]


def assert_resumes_exactly(engine, make, whole, folder, stop, **options):
    model, restarts = resume(engine, make, folder, stop, **options)
    assert (model.seen, restarts) == (whole.seen[stop:], []), f"after {stop} batches"
    assert model.validations == whole.validations[len(whole.validations) - len(model.validations) :]
    assert model.global_step == whole.global_step
    return model


def assert_starts_again(engine, make, whole, folder, stop, **options):
    """The stopped epoch has all its rows after the resume, and the later ones are as ever."""
    model, restarts = resume(engine, make, folder, stop, **options)
    epoch = whole.seen[stop - 1].epoch
    assert len(restarts) == 1, f"after {stop} batches"
    assert rows_by_epoch(model.seen) == {key: rows for key, rows in rows_by_epoch(whole.seen).items() if key >= epoch}
    assert len(model.validations) == len(whole.validations[epoch:])
    return restarts[0]
