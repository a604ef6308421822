"""What `ExactResume` costs: a run's start, the time to reach a position, a loader's time, and the memory of a move.

The times are the process's own, so that other work on the machine does not count.
"""

import tempfile
import threading
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.profilers import PassThroughProfiler
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

import lightning_ballast as lb
from ci.measures import fitting, memory, models
from ci.measures.fitting import verdict
from lightning_ballast.testing import engine_trainer

fit = partial(fitting.fit, use_distributed_sampler=True)
"""That is the Trainer's default."""


class Numbers(Dataset):
    """It is nearly free to read, so that a run can reach its ten millionth sample."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitems__(self, rows):
        return [rows[0]]


class Slow(Numbers):
    """A sample takes a millisecond of work."""

    __getitems__ = None

    def __getitem__(self, row):
        end = time.process_time() + 0.001
        while time.process_time() < end:
            pass
        return row


class SlowStream(IterableDataset):
    """It has a state, which is the dearest case."""

    def __init__(self, size):
        self.rows, self.place = Slow(size), 0

    def __iter__(self):
        for self.place in range(self.place, len(self.rows)):  # noqa: B020
            yield self.rows[self.place]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Reader(LightningModule):
    """`starts` has the time at which each batch began."""

    def __init__(self, loader):
        super().__init__()
        self.weight, self.loader, self.starts = torch.nn.Parameter(torch.ones(())), loader, []

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch, batch_idx):
        self.starts.append(time.process_time())
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def _seconds_to_first_batch(device, position):
    from torchdata.stateful_dataloader import StatefulDataLoader

    seconds, steps = {}, position // 100_000
    for name, loader, callbacks in (
        ("Ballast", DataLoader, lambda: [lb.ExactResume()]),
        ("StatefulDataLoader", StatefulDataLoader, list),
    ):
        first, second = (Reader(loader(Numbers(position * 6 // 5), 100_000, shuffle=True)) for _ in range(2))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "stop.ckpt")
            fit("single", device, first, callbacks(), max_steps=steps).save_checkpoint(path)
            start = time.process_time()
            fit("single", device, second, callbacks(), max_steps=steps + 1, max_epochs=-1, ckpt_path=path)
        seconds[name] = second.starts[0] - start
    return seconds


def _start(device, size, has_replacement):
    """The seconds to the first batch and the MiB that five steps add, without and with the callback."""
    memory.return_freed_memory()
    costs = {False: [], True: []}
    for is_exact in [False, True] * 3:
        sampler = RandomSampler(range(size), has_replacement, size * 100 if has_replacement else None)
        model, peak, start = Reader(DataLoader(Numbers(size), 64, sampler=sampler)), memory.Peak(), time.process_time()
        fit("single", device, model, [lb.ExactResume()] * is_exact, max_steps=5)
        costs[is_exact].append((model.starts[0] - start, peak.added()))
    return [tuple(map(min, zip(*each, strict=True))) for each in costs.values()]


class Fetches(PassThroughProfiler):
    def __init__(self):
        super().__init__()
        self.seconds = []

    def start(self, action):
        if action.endswith("train_dataloader_next"):
            self.seconds.append(-time.process_time())

    def stop(self, action):
        if action.endswith("train_dataloader_next"):
            self.seconds[-1] += time.process_time()


def _seconds_a_batch(device, is_stream):
    """Of a fetch and of a whole step, without and with the callback. Each is the best median of seven runs in turn."""
    medians = {False: [], True: []}
    for is_exact in [False, True] * 7:
        model = Reader(DataLoader(SlowStream(1280), 64) if is_stream else DataLoader(Slow(1280), 64, shuffle=True))
        fit("single", device, model, [lb.ExactResume()] * is_exact, profiler=(fetches := Fetches()))
        steps = [later - earlier for earlier, later in pairwise(model.starts)]
        medians[is_exact].append((median(fetches.seconds), median(steps)))
    return [tuple(map(min, zip(*each, strict=True))) for each in medians.values()]


def _trainer(engine, device, callbacks, **options):
    options |= {"units": [models.Block], "sharded_checkpoint": True, "limit_val_batches": 0}
    return engine_trainer(engine, accelerator=device, callbacks=[lb.ExactResume(), *callbacks], **options)


def _write(device, engine, path):
    trainer = _trainer(engine, device, [], max_steps=1)
    trainer.fit(models.large(2, optimizer="adamw"))
    trainer.save_checkpoint(path)


class PassingMemory(Callback):
    """The peak of a rank's own memory while it loads, less what stays. Mapped files are the system's cache."""

    def on_fit_start(self, trainer, module):
        self.peak, self.loading = 0.0, True
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while self.loading:
            self.peak = max(self.peak, memory.status("RssAnon"))
            time.sleep(0.0005)

    def on_train_start(self, trainer, module):
        self.loading = False
        self.added = max(self.peak - memory.status("RssAnon"), 0)


def _move(device, engine, path):
    memory.return_freed_memory()
    meter = PassingMemory()
    _trainer(engine, device, [meter], max_steps=2).fit(models.large(2, optimizer="adamw"), ckpt_path=path)
    return meter.added


def resume(run):
    for position in (1_000_000, 10_000_000):
        (seconds,) = run(_seconds_to_first_batch, position, ranks=1)
        figures = ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())
        yield f"Resuming at sample {position:,}", "seconds", f"{seconds['Ballast']:.1f} s", figures
    for size, has_replacement in ((1_000_000, False), (10_000_000, False), (10_000_000, True)):
        ((stock, exact),) = run(_start, size, has_replacement, ranks=1)
        name = f"Starting on {size:,} samples" + f", of which {size * 100:,} are drawn" * has_replacement
        stock, exact = (f"{seconds:.2f} s and {added:.0f} MiB" for seconds, added in (stock, exact))
        yield name, "as stock Lightning", exact, f"{stock} with no callback"
    for kind in ("map-style", "a stream"):
        ((stock, exact),) = run(_seconds_a_batch, kind == "a stream", ranks=1)
        share = exact[0] / stock[0] - 1
        fetch, step = (
            f"{1000 * own:.1f} ms against {1000 * other:.1f}" for own, other in zip(exact, stock, strict=True)
        )
        figures = f"{fetch} to fetch 64 samples, and {step} for the whole step"
        yield (
            f"`ExactResume`, {kind}, with 1 ms a sample",
            "2% of the loader's time",
            verdict(share, 0.02, f"{share:.1%}"),
            figures,
        )
    for before, after, ranks in (("zero3", "fsdp2", 2), ("fsdp2", "zero3", 2), ("zero2", "single", 1)):
        if run.has(before) and run.has(after):
            with tempfile.TemporaryDirectory() as folder:
                run(_write, before, path := Path(folder, "moving.ckpt"))
                added = max(run(_move, after, path, ranks=ranks))
            figures = "the checkpoint has 432 MiB, and its largest tensor 4"
            yield f"Memory added by a move, {before} to {after}", "about one tensor", f"{added:.0f} MiB", figures
