"""A user's training script around `lb.Loop`, with dropout, BatchNorm, augmentation, metrics and two schedulers."""

import random
from itertools import chain, islice

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

import lightning_ballast as lb
from tests.support.looping import Job
from tests.support.models import Block
from tests.support.regression import seeded
from tests.support.running import assert_close
from tests.support.shuffled import Rows

EPOCHS = 2


class Noisy(nn.Module):
    def __init__(self, dropout=0.25, batch_norm=True):
        super().__init__()
        self.blocks = seeded(lambda: nn.Sequential(Block(), Block()))
        self.norm = nn.BatchNorm1d(5, affine=False) if batch_norm else nn.Identity()
        self.seen, self.dropout = SumMetric(sync_on_compute=False), dropout

    def forward(self, inputs):
        normed = self.norm(inputs.repeat(2, 1))[: len(inputs)]
        return self.blocks(F.dropout(inputs + 0.1 * normed, self.dropout, self.training))


def shuffled(size, share, shares, rows=12, **options):
    """As a script has it that runs on any number of ranks."""
    data = Rows(rows)
    if shares == 1:
        return DataLoader(data, size, shuffle=True, **options)
    return DataLoader(data, size, sampler=DistributedSampler(data, shares, share), **options)


class Script:
    """`history` has what each batch held and drew, and what each epoch's end saw. Each `form` is a way to loop."""

    def __init__(
        self, engine, callbacks, *, form="epochs", loader=shuffled, size=4, network=Noisy, counts=True, **options
    ):
        torch.seed()  # A new process has other random numbers.
        self.form, self.history, self.epochs, self.after_a_step = form, [], EPOCHS, lambda: None
        self.job = job = Job(engine, [], model=network())
        self.by_step = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)
        self.by_epoch = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
        self.make_loader = lambda: loader(size // job.ranks, job.rank, job.ranks)
        self.loader, fabric = self.make_loader(), getattr(job, "fabric", None)
        if fabric is not None and loader is shuffled:
            self.loader = fabric.setup_dataloaders(shuffled(size // job.ranks, 0, 1))
        self.count = SumMetric(sync_on_compute=False)
        state = {"by step": self.by_step, "by epoch": self.by_epoch} | ({"count": self.count} if counts else {})
        options |= {"fabric": fabric, "log_folder": job.loop._host.log_folder}
        self.loop = lb.Loop(job.model, job.optimizer, callbacks, **{"state": state} | options)

    def run(self, start=None):
        with self.loop:
            self.loop.load(start)
            FORMS[self.form](self, self.loop)
        self.weights, self.rate = self.job.weights(), self.job.optimizer.param_groups[0]["lr"]
        return self

    def step(self, batches):
        with self.loop.step():
            for batch in batches:
                drawn = torch.rand(()).item(), np.random.rand(), random.random()
                place = {"step": self.loop.global_step, "batch": self.loop.batch_index}
                self.history.append(place | {"rows": batch["row"].tolist(), "x": batch["x"].tolist(), "drawn": drawn})
                self.job.inner.seen.update(batch["row"].sum())
                self.count.update(1)
                self.loop.backward(F.mse_loss(self.job.model(batch["x"]), batch["x"].flip(1)))
        self.by_step.step()
        self.after_a_step()

    def validate(self, epoch):
        with torch.no_grad():
            score = sum(self.job.model.eval()(torch.rand(size, 5)).sum().item() for size in self.loop.batches([2]))
        self.job.model.train()
        sums = [metric.sum_value.item() for metric in (self.job.inner.seen, self.count)]
        self.history.append({"epoch": epoch, "score": score, "sums": sums})

    def cool_down(self):
        self.by_epoch.step()
        self.job.inner.blocks[0].gain.data.mul_(0.9)

    def rows(self):
        return [each["rows"] for each in self.history if "rows" in each]


def flat(script, loop):
    for batch in loop.batches(script.loader, epochs=script.epochs):
        script.step([batch])


def by_epochs(script, loop):
    for epoch, batches in loop.epochs(script.loader, script.epochs):
        script.job.inner.seen.reset()
        if hasattr(sampler := getattr(script.loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)
        for batch in batches:
            script.step([batch])
        script.validate(epoch)
        script.by_epoch.step()


def scheduler_first(script, loop):
    for _, batches in loop.epochs(script.loader, script.epochs):
        if loop.global_step:
            script.cool_down()
        for batch in batches:
            script.step([batch])


def accumulating(script, loop):
    for micro_batches in loop.batches(script.loader, epochs=script.epochs, accumulate=2):
        script.step(micro_batches)


def collecting(script, loop):
    """Its steps reach across the epochs, as do those of the next."""
    batches = loop.batches(script.loader, epochs=script.epochs)
    while group := list(islice(batches, 2)):
        script.step(group)


def fetching_in_the_step(script, loop):
    batches = loop.batches(script.loader, epochs=script.epochs)
    for first in batches:
        script.step(chain([first], islice(batches, 1)))


def only_fetching_in_the_step(script, loop):
    batches = loop.batches(script.loader, epochs=float("inf"))
    while loop.global_step < 4:
        script.step(islice(batches, 2))


def twice_on_each(script, loop):
    for batch in loop.batches(script.loader, epochs=script.epochs):
        script.step([batch])
        script.step([batch])


def leaving_some_out(script, loop):
    for epoch, batches in loop.epochs(script.loader, script.epochs):
        for batch in batches:
            if loop.batch_index != 1 + epoch:
                script.step([batch])
        script.by_epoch.step()


def short_epochs(script, loop):
    for epoch, batches in loop.epochs(script.loader, script.epochs + 1):
        for batch in batches:
            script.step([batch])
            if loop.batch_index == 1:
                break
        script.validate(epoch)


def in_stages(script, loop):
    """The first stage ends early, and the second has other data."""
    for batch in loop.batches(script.loader, epochs=2):
        script.step([batch])
        if loop.global_step == 2:
            break
    script.cool_down()
    for batch in loop.batches(shuffled(2, script.job.rank, script.job.ranks, rows=4 * script.job.ranks), epochs=4):
        script.step([batch])


def new_loaders(script, loop):
    for epoch in range(loop.epoch, script.epochs):
        for batch in loop.batches(script.make_loader(), epochs=epoch + 1):
            script.step([batch])
        script.validate(epoch)
        script.by_epoch.step()


def pausing(script, loop):
    for until in (2, 4, 6):
        for batch in loop.batches(script.loader, epochs=script.epochs):
            if loop.global_step >= until:
                break
            script.step([batch])


FORMS = {"epochs": by_epochs} | {
    form.__name__: form
    for form in (
        *(flat, scheduler_first, accumulating, collecting, fetching_in_the_step, only_fetching_in_the_step),
        *(twice_on_each, leaving_some_out, short_epochs, in_stages, new_loaders, pausing),
    )
}


def saved_in(folder):
    if dist.is_initialized():
        dist.barrier()
    return sorted(folder.glob("*.ckpt"))


def assert_goes_on_to_the_bit(resumed, whole, path=None):
    rest = resumed.history
    assert rest == whole.history[len(whole.history) - len(rest) :], path
    assert_close(resumed.weights, whole.weights, 0)
    assert resumed.rate == whole.rate, path
    if rest:  # Each rank gets its own buffers back at its first batch.
        assert_close(dict(resumed.job.inner.norm.named_buffers()), dict(whole.job.inner.norm.named_buffers()), 0)


def check_every_safe_point(engine, folder, every=1, **options):
    """Returns the undisturbed run."""
    saver = lb.Checkpoints(folder, every_n_steps=every, keep=100)
    whole = Script(engine, [lb.ExactResume(3), saver], **options).run()
    paths = saved_in(folder)
    assert len(paths) > 1
    for path in paths:
        resumed = Script(engine, [lb.ExactResume(3)], **options).run(path)
        assert bool(resumed.rows()) == (not path.name.endswith(f"={whole.loop.global_step}.ckpt"))
        assert_goes_on_to_the_bit(resumed, whole, path)
    return whole
