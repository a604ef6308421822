"""What a `ShardedStream` costs beside a plain stream, and how its saves and resumes grow."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, IterableDataset

import lightning_ballast as lb
from ci.measures.fitting import verdict
from ci.measures.resuming import Reader, fit

BATCH, SAMPLES = 64, 2304


class Tokens(IterableDataset):
    """Rows of 1,024 tokens and labels, each of which takes some work. It has a state, which is the dearest case."""

    def __init__(self, samples, seconds, shard=0, shards=1):
        self.length, self.seconds, self.shard, self.next = samples // shards, seconds, shard, 0

    def __iter__(self):
        while self.next < self.length:
            end = time.process_time() + self.seconds
            tokens = torch.arange(1024) + self.next + self.shard
            while time.process_time() < end:
                pass
            self.next += 1
            yield {"input_ids": tokens, "labels": tokens}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def _seconds_for_an_epoch(device, shards, shuffle, workers):
    """Of the plain stream with no callback, and of the sharded one with `ExactResume`. Each is the best of three."""
    seconds = {False: [], True: []}
    for is_sharded in [False, True] * 3:
        make = partial(Tokens, SAMPLES, 0.001)
        stream = lb.ShardedStream(make, shards, shuffle=shuffle) if is_sharded else make()
        model = _Timed(DataLoader(stream, BATCH, num_workers=workers))
        fit("single", device, model, [lb.ExactResume()] * is_sharded)
        seconds[is_sharded].append(model.ended - model.began)
    return [min(each) for each in seconds.values()]


class _Timed(Reader):
    """Lightning begins to read as soon as it has the loader."""

    def train_dataloader(self):
        self.began = time.perf_counter()
        return self.loader

    def on_train_epoch_end(self):
        self.ended = time.perf_counter()


class _Saver(Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            start = time.process_time()
            trainer.save_checkpoint(self.path)
            self.seconds = time.process_time() - start


def _save_and_resume(device, shards, rows):
    """The checkpoint's bytes, and the seconds for the save and to the first batch, after so many rows of each shard."""
    stream = lb.ShardedStream(partial(Tokens, 10**12, 0), shards, shuffle=100)
    first, second = (Reader(DataLoader(stream, shards * 50, collate_fn=len)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stop.ckpt")
        fit("single", device, first, [lb.ExactResume(), saver := _Saver(path, rows // 50)], max_steps=rows // 50)
        start = time.process_time()
        fit("single", device, second, [lb.ExactResume()], max_steps=rows // 50 + 1, ckpt_path=path)
        return path.stat().st_size, saver.seconds, second.starts[0] - start


def stream(run):
    for shards, shuffle, workers in ((1, 0, 0), (12, 0, 0), (12, 100, 0), (12, 100, 1)):
        ((plain, sharded),) = run(_seconds_for_an_epoch, shards, shuffle, workers, ranks=1)
        name = f"`ShardedStream`, {shards} shards, `shuffle={shuffle}`, {workers} workers, with 1 ms a sample"
        share = sharded / plain - 1
        figures = f"{sharded:.3f} s against {plain:.3f} for an epoch of {SAMPLES} samples"
        yield name, "5% over the plain stream", verdict(share, 0.05, f"{share:.1%}"), figures
    for shards, rows in ((24, 500), (24, 5000), (240, 500)):
        ((size, saving, resuming),) = run(_save_and_resume, shards, rows, ranks=1)
        figures = f"the checkpoint has {size / 1000:.0f} kB, and its save took {saving:.2f} s"
        yield f"Resuming {shards} shards at their sample {rows:,}", "as at any sample", f"{resuming:.2f} s", figures
