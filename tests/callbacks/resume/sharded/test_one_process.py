"""A `ShardedStream` on one device: its order, its shuffle, its resume and what it refuses."""

import itertools
import multiprocessing
import pickle
import random
import threading
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

import lightning_ballast as lb
from lightning_ballast.callbacks.resume.sharded import rounds
from lightning_ballast.callbacks.resume.sharded.shard import Mark, Reading, Shard, by_itself
from tests.callbacks.resume.reading import (
    Reader,
    assert_resumes_exactly,
    assert_starts_again,
    read,
    resume,
    saving_after,
)
from tests.callbacks.resume.sharded.shards import (
    READS,
    Stateful,
    loader_of,
    plain,
    promised_steps,
    rows_of,
    sample,
    steps_of,
    train,
)

LENGTHS = (40, 37, 5)


def rows_in(model, epoch=0):
    return [row for batch in model.seen if batch.epoch == epoch for row in batch.rows]


def test_the_shards_take_turns_and_a_short_one_starts_again():
    model = train("single", loader_of(LENGTHS, 7))
    assert rows_of(steps_of([model.seen], 1)) == promised_steps(LENGTHS, 7) * 2
    told = [each for each in model.messages if "were repeats" in each]
    assert ["120 samples" in each and "38 were repeats" in each and "Shard 2" in each for each in told] == [True] * 2
    assert ["more evenly" in each for each in told] == [True, False]


def test_equal_shards_are_read_once_and_nothing_is_said():
    READS.clear()
    model = train("single", loader_of((32, 32), 5, shuffle=20), max_epochs=1)
    assert sorted(rows_in(model)) == [*range(32), *range(10_000, 10_032)]
    assert (dict(READS), model.messages) == ({0: 32, 1: 32}, [])


def test_drop_last_fills_the_last_step_up():
    model = train("single", loader_of((7, 7), 3, drop_last=True), max_epochs=1, accumulate_grad_batches=2)
    assert [len(batch.rows) for batch in model.seen] == [3] * 6
    assert rows_in(model)[12:] == [6, 10_006, 0, 10_000, 1, 10_001]


def test_a_short_shard_beside_an_endless_one_is_told_of():
    model = train("single", loader_of((10**9, 600), 2), max_steps=770)
    assert len([each for each in model.messages if "Shard 1 is the shortest, with 600" in each]) == 1


def test_shards_that_are_all_the_same_are_told_of():
    def crops(*_):
        return ({"row": row} for row in torch.randint(10**6, (20,)).tolist())

    def unseen(shard, _):
        return [range(shard, shard + 1)] * 20

    model = train("single", loader_of((20,) * 3, 30, kind=crops, shuffle=20))
    assert len([each for each in model.messages if "All 3 shards of training loader 0 seem" in each]) == 1
    loader = DataLoader(lb.ShardedStream(unseen, 3), 30, collate_fn=lambda rows: {"row": [each[0] for each in rows]})
    assert not train("single", lambda _: loader).messages


def test_a_resume_at_the_end_of_a_shard_does_not_take_the_shards_for_the_same(tmp_path):
    make = loader_of((16, 20), 32)
    whole = train("single", make, saving_after([1], tmp_path), max_epochs=1)
    model = assert_resumes_exactly("single", make, whole, tmp_path, 1, max_epochs=1)
    assert not [each for each in model.messages if "same samples" in each]


def test_the_shuffle_stays_within_its_buffer_and_differs_by_shard_and_epoch():
    model = train("single", loader_of((100, 100), 20, shuffle=40))
    orders = [[row % 10_000 for row in rows_in(model, epoch)[shard::2]] for epoch in (0, 1) for shard in (0, 1)]
    assert len({tuple(order) for order in [*orders, range(100)]}) == 5
    for order in orders:
        assert [sorted(order[at : at + 40]) for at in (0, 40, 80)] == [
            [*range(100)[at : at + 40]] for at in (0, 40, 80)
        ]
    noise = [value for batch in model.seen for value in batch.noise]
    assert len(set(noise)) == len(noise) - 2  # The first sample of each shard has the same numbers.


@settings(max_examples=40)
@given(
    st.integers(1, 400),
    st.sampled_from([0, 2, 16, 17, 50]),
    st.sampled_from([plain, Stateful]),
    st.lists(st.integers(1, 200), min_size=1, max_size=4),
)
def test_a_shard_goes_on_from_any_mark(length, shuffle, kind, stretches):
    def shard():
        return Shard(Reading(partial(kind, [length]), 1, shuffle, seed=5), 0)

    def take(shard, count):
        pieces = []
        while (missing := count - sum(len(piece.samples) for piece in pieces)) > 0:
            pieces += shard.read(min(missing, 16))
        return [each for piece in pieces for each in piece.samples], pieces[-1].mark

    with by_itself():
        (whole, _), done, mark = take(shard(), sum(stretches)), 0, None
        for count in stretches:
            resumed = shard()
            assert resumed.seek(done, mark, trusts_state=False) == "proven"
            samples, mark = take(resumed, count)
            assert samples == whole[done : done + count]
            done, mark = done + count, Mark.load(mark.export())


@pytest.mark.parametrize("shuffle", [0, 20])
def test_it_resumes_from_any_batch(tmp_path, shuffle):
    make, stops = loader_of(LENGTHS, 16, shuffle=shuffle), (1, 5, 7, 8, 9)
    whole = train("single", make, saving_after(stops, tmp_path))
    for stop in stops:
        assert_resumes_exactly("single", make, whole, tmp_path, stop)


def test_workers_and_batch_sizes_do_not_change_a_step(tmp_path):
    make = partial(loader_of, LENGTHS, shuffle=20, kind=Stateful)
    whole = steps_of([train("single", make(12), saving_after([3], tmp_path), max_epochs=3).seen], 1)
    for size, workers, persist in ((4, 2, True), (6, 5, False)):
        options = {"accumulate_grad_batches": 12 // size, "max_epochs": 3}
        loader = make(size, num_workers=workers, persistent_workers=persist)
        model, restarts = resume("single", loader, tmp_path, 3, **options)
        assert (steps_of([model.seen], 12 // size), restarts) == (whole[3:], [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_give_the_same(tmp_path, context):
    whole = train("single", loader_of(LENGTHS, 12, shuffle=20), saving_after([3], tmp_path))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    assert_resumes_exactly("single", loader_of(LENGTHS, 12, shuffle=20, **options), whole, tmp_path, 3)


def test_a_state_spares_the_reading_and_the_checkpoint_holds_no_buffer(tmp_path):
    class Unloadable(Stateful):
        def __iter__(self):
            return (SimpleNamespace(**each, load=bytes(1000)) for each in super().__iter__())

    def collate(samples):
        return {"row": [each.row for each in samples], "noise": [each.noise for each in samples]}

    make = loader_of((10**9,) * 2, 200, kind=Unloadable, shuffle=100, collate_fn=collate)
    whole = train("single", make, saving_after([10, 40], tmp_path), max_steps=41)
    for stop in (10, 40):
        READS.clear()
        model, _ = resume("single", make, tmp_path, stop, max_steps=stop + 1)
        assert model.seen == [whole.seen[stop]]
        assert max(READS.values()) < 700
        assert torch.load(tmp_path / f"{stop}.ckpt", weights_only=True)
        assert (tmp_path / f"{stop}.ckpt").stat().st_size < 40_000


class Forgetful(Stateful):
    """Its state omits a running sum."""

    def __iter__(self):
        total = 0
        for each in super().__iter__():
            yield each | {"row": (total := total + each["row"])}


class Unsavable(Stateful):
    def state_dict(self):
        return super().state_dict() | {"other": SimpleNamespace()}


class WithAGenerator(Stateful):
    """Its state omits that too."""

    def __init__(self, *args):
        super().__init__(*args)
        self.random = random.Random(self.shard)

    def __iter__(self):
        return (each | {"row": self.random.randrange(10**6)} for each in super().__iter__())


@pytest.mark.parametrize(
    ("kind", "said"), [(Forgetful, ["was read forward"]), (Unsavable, []), (WithAGenerator, [])], ids=str
)
def test_a_state_is_checked(tmp_path, kind, said):
    make = loader_of((500, 500), 100, kind=kind)
    whole = train("single", make, saving_after([8], tmp_path), max_epochs=1)
    assert len([each for each in whole.messages if "cannot be saved" in each]) == (kind is Unsavable)
    model = assert_resumes_exactly("single", make, whole, tmp_path, 8, max_epochs=1)
    assert ["was read forward" for each in model.messages if "was read forward" in each] == said


def test_a_shard_that_cannot_be_repeated_starts_the_epoch_again(tmp_path):
    def by_the_clock(lengths, shard, _):
        return (sample(shard, row) for row in random.SystemRandom().sample(range(lengths[shard]), lengths[shard]))

    make = loader_of((30, 30), 10, kind=by_the_clock, shuffle=25)
    whole = train("single", make, saving_after([1], tmp_path))
    assert "(ShardedStream) does not give the batches" in assert_starts_again("single", make, whole, tmp_path, 1)


def test_shards_may_pick_their_files_from_one_shuffle():
    def picking(_, shard, shards):
        random.shuffle(rows := list(range(60)))
        yield from ({"row": row} for row in rows[shard::shards])

    model = train("single", loader_of((20,) * 3, 10, kind=picking))
    assert sorted(rows_in(model, 0)) == sorted(rows_in(model, 1)) == list(range(60))
    assert rows_in(model, 0) != rows_in(model, 1)


def test_a_collator_that_makes_a_generator_resumes(tmp_path):
    class Masking:
        generator = None

        def __call__(self, samples):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            return {"row": [each["row"] for each in samples], "noise": torch.rand(1, generator=self.generator)}

    whole = train("single", loader_of((9, 9), 4, collate_fn=Masking()), saving_after([2], tmp_path))
    assert len({batch.noise[0] for batch in whole.seen}) == len(whole.seen)
    assert_resumes_exactly("single", loader_of((9, 9), 4, collate_fn=Masking()), whole, tmp_path, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_is_not_split_again_and_resumes_by_its_state(tmp_path, workers):
    import datasets

    whole_stream = datasets.Dataset.from_dict({"row": range(900)}).to_iterable_dataset(num_shards=4)
    stream = lb.ShardedStream(lambda shard, shards: whole_stream.shard(shards, shard), 2, shuffle=30)

    def make(_):
        return DataLoader(stream, 100, num_workers=workers, multiprocessing_context="fork" if workers else None)

    whole = train("single", make, saving_after([8], tmp_path))
    assert sorted(rows_in(whole, 0)) == sorted(rows_in(whole, 1)) == list(range(900))
    assert not assert_resumes_exactly("single", make, whole, tmp_path, 8).messages


def test_a_pipeline_of_torchdata_resumes_by_its_state(tmp_path):
    from torchdata import nodes

    def pipeline(lengths, shard, shards):
        return nodes.Loader(nodes.IterableWrapper(Stateful(lengths, shard, shards)))

    make = loader_of((1000,), 100, kind=pipeline)
    whole = train("single", make, saving_after([9], tmp_path), max_epochs=1)
    READS.clear()
    assert_resumes_exactly("single", make, whole, tmp_path, 9, max_epochs=1)
    assert READS[0] < 500


def test_tensors_come_from_a_worker_as_they_are():
    memory = torch.arange(10**6)

    def tensors():
        return [memory[5:9], torch.ones(2, 3).T, torch.ones(2).bfloat16(), torch.eye(2).to_sparse(), torch.tensor(True)]

    def check(each):
        torch.testing.assert_close(each, tensors(), rtol=0, atol=0)
        each[0].add_(0)
        return {"row": each[0].untyped_storage().nbytes()}

    def start_worker(_):
        assert get_worker_info().dataset is stream

    stream = lb.ShardedStream(lambda *_: [tensors()], 1)
    options = {"collate_fn": check, "worker_init_fn": start_worker, "multiprocessing_context": "fork"}
    loader = DataLoader(stream, None, num_workers=1, **options)
    assert rows_in(train("single", lambda _: loader, max_epochs=1)) == [32]


def test_it_resumes_beside_a_longer_loader(tmp_path):
    class Both(Reader):
        def training_step(self, batch, number):
            return super().training_step(batch[0], number)

    def make(module):
        return [loader_of((5, 5), 4, shuffle=3)(module), DataLoader(range(8))]

    whole = train("single", make, saving_after([2, 4, 7], tmp_path), kind=Both)
    for stop in (2, 4, 7):
        assert_resumes_exactly("single", make, whole, tmp_path, stop, kind=Both)


@pytest.mark.parametrize(
    ("other", "change"),
    [
        (loader_of((9, 9, 9), 4), "number of shards was 2, and is now 3"),
        (loader_of((9, 9), 4, shuffle=5), "shuffle buffer was 0, and is now 5"),
        (lambda _: DataLoader([{"row": 1}] * 9), "data was a ShardedStream"),
    ],
)
def test_another_stream_is_refused_inside_an_epoch_and_read_after_it(tmp_path, other, change):
    train("single", loader_of((9, 9), 4), saving_after([2, 5], tmp_path))
    with pytest.raises(lb.CheckpointError, match=change):
        resume("single", other, tmp_path, 2)
    model, restarts = resume("single", other, tmp_path, 5)
    assert (sorted(rows_in(model, 1)), restarts) == (sorted(rows_in(train("single", other), 1)), [])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 4, "persistent_workers": True}], ids=str)
def test_without_exact_resume_each_sample_comes_once_in_a_new_order(options):
    model = read("single", loader_of((20, 0, 7), 4, shuffle=10, **options))
    assert sorted(rows_in(model, 0)) == sorted(rows_in(model, 1)) == [*range(20), *range(20_000, 20_007)]
    assert rows_in(model, 0) != rows_in(model, 1)


def test_a_share_has_its_own_shards_and_leaves_the_generators_alone():
    stream = pickle.loads(pickle.dumps(lb.ShardedStream(partial(plain, (2, 2, 2, 1)), "4", share=[1, 2])))
    before = random.getstate()
    assert [each["row"] for each in stream] == [10_000, 30_000, 10_001]
    assert random.getstate() == before


OUTSIDE = random.Random(0)
USED_UP = [iter([{"row": 0}]), iter([{"row": 1}] * 3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda shard, _: [{"row": 0}] * (1 - shard), r"`make\(1, 2\)` gives no sample"),
        (lambda *_: None, r"`make\(0, 2\)` must return an iterable of that shard's samples; got a NoneType"),
        (lambda shard, _: USED_UP[shard], "must return a new iterable each time"),
        (lambda *_: ({"row": OUTSIDE.random()} for _ in itertools.count()), "`make.OUTSIDE`, which was made outside"),
    ],
)
def test_a_wrong_make_is_refused(make, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        train("single", lambda _: DataLoader(lb.ShardedStream(make, 2), 2))


@pytest.mark.parametrize(
    ("name", "value"), [("make", [1]), ("shards", 0), ("shuffle", True), ("share", (2, 2)), ("share", 1)]
)
def test_a_wrong_argument_is_refused(name, value):
    with pytest.raises(lb.ConfigurationError, match=f"`{name}` must be"):
        lb.ShardedStream(**{"make": range, "shards": 2, name: value})


def test_an_exception_names_its_shard():
    def make(shard, _):
        return ({"row": 1 // (row - 20 * shard + 1)} for row in range(30))

    with pytest.raises(ZeroDivisionError) as caught:
        train("single", lambda _: DataLoader(lb.ShardedStream(make, 2), 2))
    assert "Ballast: this has come from `make(1, 2)`." in str(getattr(caught.value, "__notes__", caught.value))


def test_fewer_files_than_shards_are_named_as_the_cause():
    import datasets

    files = datasets.Dataset.from_dict({"row": range(8)}).to_iterable_dataset(num_shards=2)
    with pytest.raises(IndexError) as caught:
        list(lb.ShardedStream(lambda shard, shards: files.shard(shards, shard), 3))
    assert "fewer than 3 files" in str(getattr(caught.value, "__notes__", caught.value))


def test_a_loop_resumes_it(tmp_path):
    def run(*, saves):
        model, seen = torch.nn.Linear(1, 1), []
        with lb.Loop(model, torch.optim.SGD(model.parameters()), [lb.ExactResume(1)]) as loop:
            if not saves:
                loop.load(tmp_path / "saved")
            for batch in loop.batches(loader_of(LENGTHS, 16, shuffle=9)(None), epochs=2):
                with loop.step():
                    loop.backward(model(torch.ones(1)).sum())
                seen.append((batch["row"].tolist(), batch["noise"].tolist()))
                if saves and len(seen) == 3:
                    loop.save(tmp_path / "saved")
        return seen

    assert run(saves=True)[3:] == run(saves=False)


def test_a_worker_that_reads_forward_shows_its_progress(monkeypatch):
    monkeypatch.setattr(rounds, "_SECONDS_BETWEEN_LOOKS", 0.01)
    has_shown = multiprocessing.get_context("fork").Event()

    def make(*_):
        yield from range(32)
        assert has_shown.wait(20)
        yield from range(32, 99)

    loader = DataLoader(lb.ShardedStream(make, 1), num_workers=1, multiprocessing_context="fork")
    with closing(rounds.OwnShards(loader, range(1), has_shown.set)) as shards:
        assert shards.open(0, 0, rounds.Start(row=50)) == ["proven"]
        assert shards.take(2) == [50, 51]


def test_a_round_of_many_shards_shows_its_progress():
    events = []

    def make(shard, _):
        events.append(shard)
        return range(99)

    loader = DataLoader(lb.ShardedStream(make, 3))
    rounds.OwnShards(loader, range(3), lambda: events.append("progress")).open(0, 0, rounds.Start())
    assert events == [0, "progress", 1, "progress", 2, "progress"]


@pytest.mark.exhaustive
def test_the_loaders_timeout_ends_a_stuck_worker_and_no_long_seek():
    is_over = multiprocessing.get_context("fork").Event()

    def make(*_):
        for row in range(496):
            time.sleep(0.008)
            yield row
        is_over.wait(20)

    loader = DataLoader(lb.ShardedStream(make, 1), num_workers=1, timeout=3, multiprocessing_context="fork")
    with closing(rounds.OwnShards(loader, range(1), lambda: None)) as shards:
        assert shards.open(0, 0, rounds.Start(row=480)) == ["proven"]
        assert shards.take(16) == list(range(480, 496))
        with pytest.raises(RuntimeError, match="timed out after 3 seconds"):
            shards.take(1)
        is_over.set()


def test_an_interrupted_seek_leaves_no_thread_that_would_keep_the_process_alive(monkeypatch):
    monkeypatch.setattr(rounds, "_SECONDS_BETWEEN_LOOKS", 0.01)
    is_over, before = multiprocessing.get_context("fork").Event(), set(threading.enumerate())

    def make(*_):
        yield from range(32)
        is_over.wait(20)

    def interrupt():
        raise KeyboardInterrupt

    loader = DataLoader(lb.ShardedStream(make, 1), num_workers=1, multiprocessing_context="fork")
    with closing(rounds.OwnShards(loader, range(1), interrupt)) as shards:
        with pytest.raises(KeyboardInterrupt):
            shards.open(0, 0, rounds.Start(row=50))
        left = [each for each in set(threading.enumerate()) - before if not each.daemon]
        is_over.set()
    assert not left
