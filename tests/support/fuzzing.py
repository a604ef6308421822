"""Damages a checkpoint's files at seeded places, and compares what Ballast then reads with what was saved."""

import random
import re
import resource
import shutil
import time
import zipfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

import lightning_ballast as lb
from lightning_ballast.checkpoint.contents import check_whole
from lightning_ballast.checkpoint.readers import Opaque, read_checkpoint
from lightning_ballast.errors import UnfinishedCheckpointError
from lightning_ballast.strategy.optimizer_state import LazyTensor
from tests.support.looping import Job
from tests.support.models import Net
from tests.support.running import fit, rank

KINDS = ("single", "loop", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
_EXTREMES = (b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\0\0\0\x10", b"r\0\0\0\x08", b"\x8e\0\0\0\0\x01\0\0\0")
"""Sizes that no file has. The last two are pickle's opcodes for a slot of its memo and for some bytes."""
_ARCHIVE_PARTS = re.compile(rb"PK\x01\x02|PK\x03\x04|PK\x05\x06|PK\x06[\x06\x07]")
_MEBIBYTES, _SECONDS = 256, 5


def write_sample(kind, path):
    """Saves a checkpoint of one of the `KINDS`. Two are written in the background. Call it on the ranks."""
    if kind == "loop":
        job = Job("ddp", [lb.EMA(0.5)])
        with job.loop as loop:
            job.train(2)
            loop.save(path)
    elif kind in ("fsdp2", "zero3"):
        fit(kind, Net(2), [lb.EMA(0.5), lb.ExactResume(0), lb.Checkpoints(path.with_suffix(""))])
        if rank() == 0:
            lb.latest_checkpoint(path.with_suffix("")).rename(path)
    else:
        fit(kind, Net(2), [lb.EMA(0.5), lb.ExactResume(0)], sharded_checkpoint=True).save_checkpoint(path)


def mutated(data, chance):
    """The bytes after one fault. Headers are hit as often as all else together, since no checksum covers them."""
    headers = [found.start() for found in _ARCHIVE_PARTS.finditer(data)]
    at = chance.choice(headers) + chance.randrange(64) if headers and chance.random() < 0.5 else None
    at = min(chance.randrange(len(data)) if at is None else at, len(data) - 1)
    length, other = chance.choice((1, 2, 4, 16, 512)), chance.randrange(len(data))
    flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
    overwriting = [flipped] * 4 + [chance.randbytes(length), bytes(length), data[other : other + length]]
    overwriting += [chance.choice(_EXTREMES), str(chance.randrange(10)).encode()]
    faults = [(data[:at] + each + data[at + len(each) :])[: len(data)] for each in overwriting]
    return chance.choice([*faults, data[:at], data[:at] + data[at + length :], data[:at] + bytes(length) + data[at:]])


def fuzz(sample, scratch, rounds, seed=0):
    """Returns how often the values were right and how often refused. Any third outcome fails."""
    chance, outcomes = random.Random(seed), Counter()
    copy = scratch / "damaged.ckpt"
    shutil.copytree(sample, copy) if sample.is_dir() else shutil.copy(sample, copy)
    files = [copy] if copy.is_file() else sorted(each for each in copy.rglob("*") if _is_read(each))
    expected, by_torch = _values(copy), {file: _as_torch_loads(file) for file in files}
    for number in range(rounds):
        file = chance.choice(files)
        whole = file.read_bytes()
        siblings = [each for each in files if each != file and each.suffix == file.suffix != ".pt"]
        is_mixed_up = siblings and chance.random() < 0.05
        _replace(file, chance.choice(siblings).read_bytes() if is_mixed_up else mutated(whole, chance))
        with bounded(f"Round {number} of seed {seed}, in {file}"):
            found = _unless_refused(_values, copy)
            assert found in (None, expected), "It gave wrong values."
            if _unless_refused(_verify, copy):
                assert found == expected, "It passed as whole, and cannot be read."
                assert _as_torch_loads(file) == by_torch[file], "It passed as whole, and torch loads other values."
        outcomes["refused" if found is None else "right"] += 1
        _replace(file, whole)
    return outcomes


@contextmanager
def bounded(what):
    """Fails if the block takes long or takes much memory. The limit on its data spares the machine."""
    limits, peak = resource.getrlimit(resource.RLIMIT_DATA), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (held + (12 * _MEBIBYTES << 20), limits[1]))
    began = time.thread_time()
    try:
        yield
        assert time.thread_time() - began < _SECONDS, "It took long."
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < _MEBIBYTES << 10, "It took much memory."
    except Exception as error:
        raise AssertionError(f"{what}: {error!r}") from error
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def _is_read(file):
    return file.is_file() and file.suffix != ".py"


def _replace(file, data):
    """Makes a new file, since the old one may still be mapped."""
    file.unlink()
    file.write_bytes(data)


def _unless_refused(read, path):
    try:
        return read(path)
    except lb.CheckpointError as error:
        message, cause = str(error), error
    assert str(path) in message, f"The error does not name the checkpoint: {message}"
    assert len(message.splitlines()) == 1
    assert isinstance(cause, UnfinishedCheckpointError), f"A restart would not pass over it: {message[-90:]}"
    return None


def _verify(path):
    check_whole(read_checkpoint(path), every_value=True)
    return True


def _values(path):
    """All that an export or a resume on another engine reads."""
    stored = read_checkpoint(path)
    weights = {key: stored.read(key) for key in stored.keys}
    optimizers = [(each.groups, each.state) for each in stored.optimizers()]
    return _comparable([stored.fetch(stored.contents), weights, optimizers, lb.load_averaged(path)])


def _as_torch_loads(file):
    is_torchs = file.suffix in (".ckpt", ".pt") and zipfile.is_zipfile(file)
    return _comparable(torch.load(file, weights_only=False)) if is_torchs else None


def _comparable(value):
    if isinstance(value, LazyTensor):
        return _comparable(value.read())
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return repr(value) if isinstance(value, Opaque | str | int | float | None) else type(value).__name__
