"""A checkpoint of format 2 has no checksum of the data, and still goes on with no sample lost or repeated.

To write the fixture, this module was run with the package and the `tests/support` of 72aaecd.
"""

import io
import random
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler

import lightning_ballast as lb
from tests.callbacks.resume import sources
from tests.callbacks.resume.reading import Seen, assert_resumes_exactly, read, resume, rows_by_epoch, saving_after
from tests.callbacks.resume.sources import REPEATABLE, UNREPEATABLE, Table
from tests.support import ROOT
from tests.support.plugin import on_ranks, pytest_sessionfinish
from tests.support.running import from_all_ranks, rank
from tests.support.shuffled import stateful

FIXTURE = ROOT / "tests" / "fixtures" / "format-2-positions.zip"
COUNT, SIZE, STOP = 48, 2, 5
"""Each run stops after five batches of its second epoch."""


class Packing(sources.ByEpoch):
    """That release told a batch sampler the epoch, which Lightning does not."""

    def __iter__(self):
        return iter([[row] for row in self.order()])


def shuffled_by_hugging_face(*_):
    import datasets

    rows = datasets.Dataset.from_dict({"row": range(COUNT)}).to_iterable_dataset(2)
    return DataLoader(rows.shuffle(seed=3, buffer_size=16), SIZE)


NAMES = ("shuffled", "subset", "in-batches", "rebuilt", "Permutations", "Lazy", "WithState", "Buffered")
LOADERS = {name: REPEATABLE[name] for name in (*NAMES, "CountingStream", "Continuing", "Forgetful")} | {
    "packing": lambda *_: DataLoader(Table(range(COUNT)), batch_sampler=Packing(COUNT)),
    "workers": partial(REPEATABLE["Buffered"], num_workers=2),
    "torchdata": lambda count, size, *share: stateful(sources.Continuing(count, *share), size, num_workers=2),
    "hugging-face": shuffled_by_hugging_face,
    "reloaded": lambda *_: DataLoader(Table(random.sample(range(500), COUNT)), SIZE, shuffle=True),
    "more-draws": lambda *_: DataLoader(Table(range(COUNT)), SIZE, sampler=RandomSampler(range(COUNT), True, 60)),
}
ON_RANKS = ("shuffled", "rebuilt", "more-draws", "Forgetful")
CASES = [*(("single", name) for name in (*LOADERS, *UNREPEATABLE)), *(("ddp", name) for name in ON_RANKS)]
FURTHER = {
    *(("ddp", name) for name in ("shuffled", "more-draws", "Forgetful")),
    *(("single", name) for name in ("workers", "SizedClockStream", "rebuilt", "more-draws", "Forgetful", "torchdata")),
}


def job(name):
    def make(module):
        return (LOADERS | UNREPEATABLE)[name](COUNT, SIZE, module.global_rank, module.trainer.world_size)

    return make, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": int(name == "reloaded")}


@pytest.mark.ranks(2)
@pytest.mark.every_engine
@pytest.mark.parametrize(
    ("engine", "name"), [pytest.param(*case, marks=[pytest.mark.exhaustive] * (case in FURTHER)) for case in CASES]
)
def test_the_rest_of_the_epoch_is_what_that_release_would_have_given(engine, name, tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        rest = [Seen(1, rows, []) for rows in torch.load(io.BytesIO(archive.read(f"{engine}-{name}.pt")))[rank()]]
        if rank() == 0:
            (tmp_path / "old.ckpt").write_bytes(archive.read(f"{engine}-{name}.ckpt"))
    make, options = job(name)
    model, restarts = resume(engine, make, tmp_path, "old", **options)
    rows = rows_by_epoch(model.seen)
    if name in UNREPEATABLE:
        # The batch that the check has read comes first, since the stream might be live.
        assert (sorted(rows[1]), rows[1].total(), len(restarts)) == (
            [*range(COUNT)],
            COUNT + 2 * len(from_all_ranks(None)) * name.endswith("Stream"),
            1,
        )
        return
    assert (rows[1], restarts) == (rows_by_epoch(rest)[1], [])
    assert [batch.rows for batch in model.seen[: len(rest)]] == [batch.rows for batch in rest]
    assert len(rows[2]) == COUNT or name in ("more-draws", "workers")
    if name in ("in-batches", "packing", "Buffered", "Continuing", "rebuilt"):
        # A new checkpoint from inside that epoch keeps its order too.
        saver = saving_after([3], tmp_path)
        again = read(engine, make, lb.ExactResume(), saver, ckpt_path=tmp_path / "old.ckpt", **options)
        assert_resumes_exactly(engine, make, again, tmp_path, 3, **options)


def write(engine, name, folder):
    make, options = job(name)
    first = sum(batch.epoch == 0 for batch in read(engine, make, lb.ExactResume(), **options).seen)
    whole = read(engine, make, lb.ExactResume(), saving_after([first + STOP], folder), **options)
    rests = from_all_ranks([batch.rows for batch in whole.seen[first + STOP :] if batch.epoch == 1])
    if rank() == 0:
        (folder / f"{first + STOP}.ckpt").rename(folder / f"{engine}-{name}.ckpt")
        torch.save(rests, folder / f"{engine}-{name}.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(FIXTURE, "x", zipfile.ZIP_DEFLATED) as fixture:
        from tests.callbacks.resume.test_released_positions import write

        for case in CASES:
            write(*case, Path(scratch)) if case[0] == "single" else on_ranks(2, write, *case, Path(scratch))
        for path in sorted(Path(scratch).iterdir()):
            fixture.write(path, path.name)
    pytest_sessionfinish()
