"""What `ExactResume` costs: the time to reach a position, a loader's time, and the memory of a move."""

import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader, Dataset

import lightning_ballast as lb
from ci.measures import memory, models
from ci.measures.fitting import fit, verdict
from lightning_ballast.testing import engine_trainer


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
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass
        return row


class Reader(LightningModule):
    """`starts` has the time at which each batch began."""

    def __init__(self, loader):
        super().__init__()
        self.weight, self.loader, self.starts = torch.nn.Parameter(torch.ones(())), loader, []

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch, batch_idx):
        self.starts.append(time.perf_counter())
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
            start = time.perf_counter()
            fit("single", device, second, callbacks(), max_steps=steps + 1, max_epochs=-1, ckpt_path=path)
        seconds[name] = second.starts[0] - start
    return seconds


def _seconds_a_batch(device):
    gaps = {False: [], True: []}
    for is_exact in [False, True] * 5:
        model = Reader(DataLoader(Slow(1280), 64, shuffle=True))
        fit("single", device, model, [lb.ExactResume()] * is_exact)
        gaps[is_exact] += [later - earlier for earlier, later in zip(model.starts, model.starts[1:], strict=False)]
    return median(gaps[False]), median(gaps[True])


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
    ((stock, exact),) = run(_seconds_a_batch, ranks=1)
    share, figures = exact / stock - 1, f"{1000 * exact:.1f} ms against {1000 * stock:.1f} for a step of 64 samples"
    yield "`ExactResume`, with 1 ms a sample", "2% of the loader's time", verdict(share, 0.02, f"{share:.1%}"), figures
    for before, after, ranks in (("zero3", "fsdp2", 2), ("fsdp2", "zero3", 2), ("zero2", "single", 1)):
        if run.has(before) and run.has(after):
            with tempfile.TemporaryDirectory() as folder:
                run(_write, before, path := Path(folder, "moving.ckpt"))
                added = max(run(_move, after, path, ranks=ranks))
            figures = "the checkpoint has 432 MiB, and its largest tensor 4"
            yield f"Memory added by a move, {before} to {after}", "about one tensor", f"{added:.0f} MiB", figures
