"""An exception keeps its type, and names the epoch, the step and the samples."""

import errno
import multiprocessing
import traceback

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import lightning_ballast as lb
from tests.callbacks.resume import sources
from tests.callbacks.resume.reading import Reader, read
from tests.support.running import at, on_engines, rank


class Damaged(sources.Table):
    def __getitem__(self, index):
        if self.rows[index] == 109:
            raise FileNotFoundError(errno.ENOENT, "No such file", "image.png")
        return super().__getitem__(index)


class Failing(Reader):
    def training_step(self, batch, index):
        if self.global_step == 7:
            raise KeyError("label")
        return super().training_step(batch[0] if isinstance(batch, list) else batch, index)


def what_is_shown(kind, make, *callbacks, engine="single", module=Reader, **options):
    others = set(multiprocessing.active_children())
    with pytest.raises(kind) as raised:
        read(engine, make, lb.ExactResume(), *callbacks, kind=module, **options)
    assert set(multiprocessing.active_children()) <= others, "The traceback keeps no worker alive."
    return "".join(traceback.format_exception_only(raised.value))


@pytest.mark.parametrize(("workers", "batch_size", "step"), [(0, 4, 2), (2, 4, 2), (0, None, 9)])
def test_in_the_dataset(workers, batch_size, step):
    shown = what_is_shown(
        FileNotFoundError, lambda _: DataLoader(Damaged(range(100, 116)), batch_size, num_workers=workers)
    )
    assert "the sample with the index 9." in shown
    assert f"in epoch 0, at step {step}, while reading training loader 0" in shown


def test_in_a_dataset_that_loads_a_batch_at_once_and_has_parts():
    rows = Subset(ConcatDataset([sources.Table(range(4)), Damaged(range(104, 112))]), range(2, 12))
    shown = what_is_shown(FileNotFoundError, lambda _: DataLoader(rows, 4))
    assert "the sample with the index 7, which is 5 in its Damaged." in shown


def test_in_the_collation():
    def collate(samples):
        return default_collate([each | {"row": None} if each["row"] == 5 else each for each in samples])

    shown = what_is_shown(RuntimeError, lambda _: DataLoader(sources.Table(range(16)), 4, collate_fn=collate))
    assert "the collation has failed on the samples with the indices [4, 5, 6, 7]" in shown
    assert "at step 1," in shown


def test_in_a_stream():
    class Breaking(sources.Stream):
        def own_rows(self):
            yield from range(7)
            raise EOFError

    assert "while reading batch 3 (counted from 0) of training loader 0" in what_is_shown(
        EOFError, lambda _: DataLoader(Breaking(0, 0, 1), 2)
    )


@pytest.mark.parametrize(
    ("make", "samples"),
    [
        (
            lambda _: DataLoader(sources.Table(range(10)), 2),
            "the samples with the indices [4, 5] from training loader 0",
        ),
        (lambda _: DataLoader(sources.Stream(10, 0, 1), 2), "batch 2 (counted from 0) of training loader 0"),
        (
            lambda _: [DataLoader(sources.Table(range(10)), 2), DataLoader(sources.Sized(4, 0, 1), 2)],
            "[4, 5] from training loader 0, and batch 0 (counted from 0) of training loader 1 in its pass 1",
        ),
    ],
    ids=["map-style", "stream", "both"],
)
def test_in_the_training_step(make, samples):
    shown = what_is_shown(KeyError, make, module=Failing)
    assert "in epoch 1, at step 7, with " in shown
    assert samples in shown


@on_engines("ddp")
def test_each_rank_names_its_own_samples_of_a_failed_backward(engine):
    def fail(trainer, _):
        if trainer.global_step == 1:
            raise ArithmeticError

    def make(_):
        return DataLoader(sources.Table(range(100, 116)), batch_sampler=sources.Batches(range(16)))

    shown = what_is_shown(ArithmeticError, make, at("on_before_backward", fail), engine=engine)
    assert f"at step 1 on rank {rank()}, with the samples with the indices {[[3, 4, 5], [6]][rank()]}" in shown


def test_the_samples_of_a_step_are_those_of_all_its_batches():
    callback, steps = lb.ExactResume(), []

    def note(*_):
        batches = callback._run.prepared[callback].samples_of_the_step()
        steps.append([samples.indices for (samples,) in batches])

    options = {"accumulate_grad_batches": 2, "max_epochs": 1}
    read(
        "single",
        lambda _: DataLoader(sources.Table(range(6)), 2),
        callback,
        at("on_before_optimizer_step", note),
        **options,
    )
    assert steps == [[[0, 1], [2, 3]], [[4, 5]]]
