"""Positions that only the rest of the epoch can prove, and those that nothing can."""

import random
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import lightning_ballast as lb
from tests.callbacks.resume.reading import (
    Reader,
    assert_resumes_exactly,
    read,
    resume,
    rows_by_epoch,
    saving_after,
)
from tests.callbacks.resume.sources import Table
from tests.support.plugin import on_ranks
from tests.support.running import on_engines

ROWS = 80


def shuffled(seed):
    return random.Random(seed).sample(range(ROWS), ROWS)


class Skipping(IterableDataset):
    """It skips the batches so far by itself, once. With another seed or with `more`, it gets that wrong."""

    def __init__(self, module, seed=0, more=0):
        self.rows = shuffled(seed)[module.global_rank :: module.trainer.world_size]
        self.module, self.more, self.first_step = module, more, module.global_step

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        skipped = 2 * self.first_step + self.more if self.module.global_step == self.first_step else 0
        return ({"row": row, "noise": 1.0, "label": row % 3} for row in self.rows[skipped:])


def skipping(module, **options):
    return DataLoader(Skipping(module, **options), 2)


def assert_has_all_rows_after_one_restart(model, restarts):
    assert len(restarts) == 1
    assert len(rows_by_epoch(model.seen)[0]) == ROWS
    assert model.validations == [model.global_step]


@pytest.mark.parametrize("fault", [{"seed": 1}, {"more": 2}, {"more": 16}], ids=str)
@on_engines("single", "ddp")
def test_data_that_skips_to_a_wrong_place_starts_again(engine, fault, tmp_path):
    whole = read(engine, skipping, lb.ExactResume(), saving_after([8], tmp_path), max_epochs=1)
    assert not assert_resumes_exactly(engine, skipping, whole, tmp_path, 8, max_epochs=1).messages
    assert_has_all_rows_after_one_restart(*resume(engine, partial(skipping, **fault), tmp_path, 8, max_epochs=1))


def test_so_it_does_if_little_of_the_epoch_is_left(tmp_path):
    """Few witnesses can come again then, although nearly all that is left would be lost."""

    def make(module, seed=0):
        rows = Skipping(module)
        rows.rows, rows.more = random.Random(seed).sample(range(1600), 1600), 14 * module.global_step
        return DataLoader(rows, 16)

    whole = read("single", make, lb.ExactResume(), saving_after([95], tmp_path), max_epochs=1)
    assert not assert_resumes_exactly("single", make, whole, tmp_path, 95, max_epochs=1).messages
    model, restarts = resume("single", partial(make, seed=1), tmp_path, 95, max_epochs=1)
    assert (len(rows_by_epoch(model.seen)[0]), len(restarts)) == (1600, 1)


def test_a_second_stop_does_not_end_that_check(tmp_path):
    read("single", skipping, lb.ExactResume(), saving_after([8], tmp_path), max_steps=8)
    other = partial(skipping, seed=1)
    read("single", other, lb.ExactResume(), saving_after([26], tmp_path), ckpt_path=tmp_path / "8.ckpt", max_steps=34)
    assert_has_all_rows_after_one_restart(*resume("single", other, tmp_path, 26, max_epochs=1))


def test_under_a_limit_no_count_can_prove_it(tmp_path):
    options = {"max_epochs": 1, "limit_train_batches": 12}
    read("single", skipping, lb.ExactResume(), saving_after([8], tmp_path), **options)
    model, restarts = resume("single", skipping, tmp_path, 8, **options)
    assert (len(model.seen), len(restarts)) == (12, 1)
    model, restarts = resume("single", skipping, tmp_path, 8, strict=False, **options)
    assert (len(model.seen), restarts, len(model.messages)) == (4, [], 1)


class FollowingTheStep(Skipping):
    """It skips whenever it is opened."""

    def __iter__(self):
        return ({"row": row} for row in self.rows[2 * self.module.global_step % len(self.rows) :])


@pytest.mark.parametrize(("left", "limit"), [(2, 1.0), (12, 1.0), (12, 0.95)])
@on_engines("single", "ddp")
def test_data_that_skips_again_when_it_is_to_start_again_gets_a_second_try(engine, left, limit, tmp_path):
    def make(module, seed=0):
        return DataLoader(FollowingTheStep(module, seed), 2)

    options, stop = {"max_epochs": 1, "limit_train_batches": limit}, ROWS // 2 // (1 + (engine == "ddp")) - left
    whole = read(engine, make, lb.ExactResume(), saving_after([stop], tmp_path), **options)
    model, restarts = resume(engine, partial(make, seed=1), tmp_path, stop, **options)
    assert len(rows_by_epoch(model.seen[-len(whole.seen) :])[0]) == ROWS * limit
    assert (len(restarts), model.validations) == (2, [model.global_step])


class Elastic(IterableDataset):
    """Its state answers for any batch size. It may be wrong about that, and then shuffles by the batch size."""

    def __init__(self, seed):
        self.rows, self.given, self.skipped = shuffled(seed), 0, 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.given, self.skipped = self.skipped, 0
        for row in self.rows[self.given :]:
            self.given += 1
            yield {"row": row, "noise": torch.rand(())}

    def state_dict(self):
        return {"world_size": 1, "given": self.given}

    def load_state_dict(self, state):
        self.skipped = state["given"]


@pytest.mark.parametrize("size", [4, 5])
def test_a_state_from_another_layout_has_to_prove_right(size, tmp_path):
    first = read(
        "single", lambda _: DataLoader(Elastic(0), 2), lb.ExactResume(), saving_after([12], tmp_path), max_steps=12
    )
    model, restarts = resume("single", lambda _: DataLoader(Elastic(0), size), tmp_path, 12, max_epochs=1)
    assert rows_by_epoch(first.seen + model.seen) == {0: dict.fromkeys(range(ROWS), 1)}
    assert (restarts, model.messages, len(model.validations)) == ([], [], 1)
    wrong = resume("single", lambda _: DataLoader(Elastic(size), size), tmp_path, 12, max_epochs=1)
    assert_has_all_rows_after_one_restart(*wrong)


class Harder(Table):
    """The label is that of the place, as with files that are sorted by their class."""

    level = 0.0

    def __getitem__(self, index):
        return {"row": float(self.rows[index]), "noise": self.level * (1 + index), "label": index % 7}


class Raising(Reader):
    def on_train_batch_end(self, *_):
        self.trainer.train_dataloader.dataset.level = float(self.global_step)

    def on_train_start(self):
        self.on_train_batch_end()


def harder(_, rows=range(ROWS)):
    return DataLoader(Harder(rows), 4, shuffle=True)


@on_engines("single", "ddp")
def test_samples_that_follow_the_step_keep_their_position_and_other_ones_do_not(engine, tmp_path):
    options = {"kind": Raising, "max_epochs": 1}
    whole = read(engine, harder, lb.ExactResume(), saving_after([5], tmp_path), **options)
    assert not assert_resumes_exactly(engine, harder, whole, tmp_path, 5, **options).messages
    assert_has_all_rows_after_one_restart(*resume(engine, partial(harder, rows=shuffled(1)), tmp_path, 5, **options))


def own_share(module, size=2):
    return DataLoader(Table(range(module.global_rank, 24, module.trainer.world_size)), size, shuffle=True)


def part(engine, make, folder, stop, *, is_first, **options):
    if is_first:
        return rows_by_epoch(read(engine, make, lb.ExactResume(), saving_after([stop], folder), **options).seen[:stop])
    model, restarts = resume(engine, make, folder, stop, **options)
    return rows_by_epoch(model.seen), restarts


def test_shares_that_the_ranks_pick_start_again_on_other_ranks_and_go_on_with_other_batches(tmp_path):
    options = {"use_distributed_sampler": False, "max_epochs": 1}
    first = part("single", partial(own_share, size=4), tmp_path, 2, is_first=True, **options)
    rest, restarts = part("single", own_share, tmp_path, 2, is_first=False, accumulate_grad_batches=2, **options)
    assert (first[0] + rest[0], restarts) == (dict.fromkeys(range(24), 1), [])
    rest, restarts = on_ranks(2, part, "ddp", own_share, tmp_path, 2, is_first=False, **options)[0]
    assert (rest[0], ["each rank picks its own" in each for each in restarts]) == (dict.fromkeys(range(24), 1), [True])


def in_order(module):
    return DataLoader(Table(range(24)), 4 // module.trainer.world_size)


def test_several_ranks_shuffle_a_sequential_loader_as_lightning_does_and_a_run_keeps_its_order(tmp_path):
    first = on_ranks(2, part, "ddp", in_order, tmp_path, 2, is_first=True, max_epochs=1)[0]
    rest, restarts = part("single", in_order, tmp_path, 2, is_first=False, max_epochs=1)
    assert sorted(first[0]) != [*range(8)]
    assert (first[0] + rest[0], restarts) == (dict.fromkeys(range(24), 1), [])
    first = part("single", in_order, tmp_path, 3, is_first=True, max_epochs=1)
    rest, restarts = on_ranks(2, part, "ddp", in_order, tmp_path, 3, is_first=False, max_epochs=1)[0]
    assert (sorted(first[0]), sorted(rest[0]), restarts) == ([*range(12)], [*range(12, 24)], [])
