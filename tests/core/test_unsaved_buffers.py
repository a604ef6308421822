"""Buffers with `persistent=False` follow a skip, a rollback and a resume, and constant ones cost nothing."""

import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support import small, standin
from tests.support.devices import on_devices
from tests.support.faulty import NAN, SPIKE
from tests.support.running import at, on_engines, rank

LARGE = 2**16


class Counts(nn.Module):
    """Each buffer notes the batches in its own way."""

    def __init__(self):
        super().__init__()
        for name, size in {"tiny": 12, "large": LARGE, "unseen": LARGE, "replaced": 12, "growing": 0}.items():
            self.register_buffer(name, torch.zeros(size), persistent=False)
        self.register_buffer("late", None, persistent=False)
        self.length = 0

    def note(self, index, amount):
        self.tiny.data[index] += amount
        self.large[index] += amount
        self.unseen.data[index] += amount
        self.replaced = self.replaced + (one := amount * torch.eye(12, device=self.tiny.device)[index])
        self.late = one if self.late is None else self.late + one
        self.growing, self.length = torch.cat([self.growing, one[None, index]]), self.length + 1

    def assert_has(self, batches, amount=1):
        for name in ("tiny", "large", "unseen", "replaced", "late"):
            assert getattr(self, name)[:12].tolist() == [amount * (index in batches) for index in range(12)], name
        assert (self.growing.tolist(), self.length) == ([amount] * len(batches), len(batches))
        assert not self.state_dict()


class Counting(small.Small):
    def __init__(self, faults=(), by_rank=False):
        super().__init__(faults, counts=Counts)
        self.amount = 1 + rank() * by_rank

    def training_step(self, batch, index):
        self.counts.note(index, self.amount)
        return super().training_step(batch, index)


def protection():
    return [lb.ExactResume(0), lb.NonFiniteGuard(), lb.SpikeRollback(500, snapshot_every=4, confirm_steps=1)]


@pytest.mark.every_engine
@on_engines()
def test_they_follow_a_skip_a_rollback_and_a_resume(engine, tmp_path):
    def run(**options):
        model = Counting({0: NAN, 2: NAN, 8: SPIKE}, by_rank=engine not in ("ddp", "tp"))  # DDP broadcasts buffers.
        small.fit(model, [*protection(), small.saving_every(10, tmp_path)], engine=engine, **options)
        model.counts.assert_has([1, 3, 4, 5, 9, 10, 11], model.amount)

    run(limit_val_batches=0)
    run(limit_val_batches=0, ckpt_path=tmp_path / "10.ckpt")


@on_engines("fsdp1")  # No other engine casts buffers in its first forward.
def test_one_device_goes_on_from_rank_0s_and_a_constant_that_the_engine_casts_is_not_saved(engine, tmp_path):
    def run(model, **options):
        model.counts.register_buffer("table", torch.full((LARGE,), 0.1), persistent=False)
        small.fit(model, [lb.ExactResume(0), small.saving_every(12, tmp_path)], limit_val_batches=0, **options)
        return model.counts

    run(Counting(by_rank=True), engine=engine, precision="bf16-mixed")
    counts = run(Counting(), ckpt_path=tmp_path / "12.ckpt", max_epochs=2, max_steps=13)
    assert counts.large[:12].tolist() == [2] + [1] * 11
    assert counts.table[0] == torch.tensor(0.1)


def test_a_skip_undoes_all_batches_of_its_step():
    small.fit(model := Counting({3: NAN}), [lb.NonFiniteGuard()], accumulate_grad_batches=3)
    model.counts.assert_has([0, 1, 2, *range(6, 12)])


def test_a_rollback_leaves_those_of_an_excluded_module():
    model = Counting({6: SPIKE})
    model.counts.register_buffer("saved", torch.zeros(1))
    small.fit(model, [lb.SpikeRollback(500, snapshot_every=4, confirm_steps=1, exclude="counts")])
    assert model.counts.tiny.nonzero().flatten().tolist() == [index for index in range(12) if index != 6]


@on_engines("ddp")
def test_a_loop_saves_each_ranks_own_and_gives_another_number_of_ranks_the_first(engine, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(1, 1), Counts())
        model.forward = model[0].forward
        return model

    def looping(model):
        return lb.Loop(model, torch.optim.SGD(model.parameters()), [lb.NonFiniteGuard()], log_folder=tmp_path)

    def wrapped(model):
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    with looping(ddp := wrapped(model := make())) as loop:
        for index, factor in enumerate([1, NAN, 1]):
            with loop.step():
                model[1].note(index, 1 + rank())
                loop.backward(ddp(torch.ones(1)).sum() * factor)
        loop.save(tmp_path / "saved")
    for wrap, amount in ((wrapped, 1 + rank()), (lambda model: model, 1)):
        with looping(wrap(fresh := make())) as loop:
            loop.load(tmp_path / "saved")
        fresh[1].assert_has([0, 2], amount)


class Rotary(nn.Module):
    """Its frequencies change with the length, as under dynamic scaling, and its table grows."""

    def __init__(self):
        super().__init__()
        self.original, self.length = torch.ones(4), 1
        self.register_buffer("frequencies", self.original, persistent=False)

    def forward(self, length):
        if length > self.length:
            self.length = torch.tensor(length)
            self.register_buffer("frequencies", torch.full((4,), float(length)), persistent=False)
            self.register_buffer("table", torch.arange(length * 2000.0), persistent=False)
        elif length == 1 < self.length:
            self.length, self.frequencies = 1, self.original
        assert self.frequencies[0] == self.length
        assert length == 1 or self.table[length * 2000 - 1]


def test_a_cache_stays_in_step_with_what_its_module_knows_of_it(tmp_path):
    class Caching(small.Small):
        def training_step(self, batch, index):
            self.rotary([2, 2, 1, 2, 3, 3, 2, 4, 5, 4, 1, 2][index])
            return super().training_step(batch, index)

    def run(**options):
        model = Caching({0: NAN, 2: NAN, 4: NAN, 8: SPIKE}, rotary=Rotary)
        small.fit(model, [*protection(), small.saving_every(1, tmp_path)], device="cpu", **options)
        assert (model.rotary.length, model.rotary.original.tolist()) == (2, [1] * 4)

    run()
    for step in (2, 6, 8):
        run(ckpt_path=tmp_path / f"{step}.ckpt")


def test_so_does_one_that_is_filled_in_place(tmp_path):
    class Filling(small.Small):
        def training_step(self, batch, index):
            self.cache.table[self.cache.filled : index + 1] += 1
            self.cache.filled = index + 1
            return super().training_step(batch, index)

    for path in (None, tmp_path / "6.ckpt"):
        model = Filling({2: NAN}, cache=Rotary)
        model.cache.register_buffer("table", torch.zeros(12), persistent=False)
        model.cache.filled = 0
        small.fit(model, [*protection(), small.saving_every(6, tmp_path)], ckpt_path=path)
        assert model.cache.table.tolist() == [1] * 12


def test_a_resume_brings_no_flag_back_without_the_object_that_it_tells_of(tmp_path):
    class Lazy(Counting):
        is_ready = False

        def training_step(self, batch, index):
            if not self.is_ready:
                self.is_ready, self.helper = True, iter(range(99))
            self.total = self.total + (next(self.helper) >= 0)
            return super().training_step(batch, index)

    for path in (None, tmp_path / "6.ckpt"):
        (model := Lazy()).register_buffer("total", torch.zeros(()), persistent=False)
        small.fit(model, [lb.ExactResume(), small.saving_every(6, tmp_path)], ckpt_path=path)
        assert model.total == 12


def test_a_cache_from_inference_mode_is_survived():
    model = small.Small({2: NAN})
    with torch.inference_mode():
        for name, size in (("tiny", 1), ("large", LARGE)):
            model.register_buffer(name, torch.ones(size), persistent=False)
    small.fit(model, protection(), device="cpu")
    assert model.tiny.sum() + model.large.sum() == 1 + LARGE


def test_a_late_write_that_torch_has_not_counted_is_not_taken_for_the_skipped_steps():
    def write(trainer, module):
        if trainer.global_step in (9, 11):
            module.table.data[trainer.global_step] = 1 if trainer.global_step == 9 else NAN

    (model := small.Small({11: NAN})).register_buffer("table", torch.zeros(LARGE), persistent=False)
    small.fit(model, [lb.NonFiniteGuard(), at("on_before_backward", write)])
    assert model.table.nonzero().flatten().tolist() == [9]


def test_such_a_write_is_soon_found_however_long_the_run_has_been(tmp_path):
    (model := nn.Linear(1, 1)).register_buffer("table", torch.zeros(LARGE), persistent=False)
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [lb.NonFiniteGuard()], log_folder=tmp_path) as loop:
        for step in range(200):
            with loop.step():
                model.table.data[0] += step >= 130
                loop.backward(model.bias.sum() * (NAN if step == 195 else 1))
    assert model.table[0] == 69


class Centring(small.Small):
    """Its layers take their centre from the first batch that they meet."""

    def __init__(self, empty):
        super().__init__(layers=lambda: nn.ModuleList(nn.Module() for _ in range(4)))
        for layer in self.layers:
            layer.register_buffer("centre", empty, persistent=False)
            layer.is_set = False

    def training_step(self, batch, index):
        for layer in self.layers:
            if not layer.is_set:
                layer.centre, layer.is_set = torch.full((LARGE,), index + 1.0, dtype=torch.bfloat16), True
        return super().training_step(batch, index)


@pytest.mark.parametrize("empty", [None, torch.zeros(0), torch.zeros(LARGE)], ids=["None", "empty", "another dtype"])
def test_one_that_is_filled_once_is_saved_and_equal_ones_take_room_once(empty, tmp_path):
    def run(model, **options):
        small.fit(model, [lb.ExactResume(0), small.saving_every(4, tmp_path)], device="cpu", **options)
        assert [layer.centre.unique().tolist() for layer in model.layers] == [[1]] * 4

    run(first := Centring(empty), max_steps=4)
    assert 2 * LARGE < (tmp_path / "4.ckpt").stat().st_size < 4 * LARGE
    run(first, ckpt_path=tmp_path / "4.ckpt", max_steps=8)  # This model has the values before it loads them.
    run(Centring(empty), ckpt_path=tmp_path / "8.ckpt")


def test_they_cross_between_a_trainer_and_a_loop(tmp_path):
    small.fit(Counting(), [lb.ExactResume(0), small.saving_every(3, tmp_path)], device="cpu", max_steps=3)
    with lb.Loop(model := Counting(), model.configure_optimizers(), log_folder=tmp_path) as loop:
        loop.load(tmp_path / "3.ckpt")
        model.counts.assert_has([0, 1, 2])
        model.counts.note(9, 1)
        loop.save(tmp_path / "loop")
    model = Counting()
    model.counts.note = lambda *_: None
    small.fit(model, [lb.ExactResume(0)], device="cpu", ckpt_path=tmp_path / "loop", max_steps=4)
    model.counts.assert_has([0, 1, 2, 9])


@on_devices("cuda")
def test_a_constant_costs_nothing_in_a_step_a_snapshot_or_a_checkpoint(tmp_path):
    def costs(size):
        def build(_, module):
            if module.built is None:
                module.built = torch.ones(size, device="cuda")

        model, callbacks, counts = small.Small({2: NAN}), protection(), []
        model.register_buffer("table", torch.ones(size), persistent=False)
        model.register_buffer("built", None, persistent=False)
        callbacks += [at("on_train_start", build), small.saving_every(12, tmp_path / str(size))]
        with standin.host_waits() as waits:
            look = at("on_train_batch_end", lambda *_: counts.append((waits.total(), torch.cuda.memory_allocated())))
            small.fit(model, [*callbacks, look])
        saved = (tmp_path / str(size) / "12.ckpt").stat().st_size
        return counts[10][0] - counts[9][0], callbacks[2].local_bytes, saved, counts[10][1] - counts[0][1]

    (waits, snapshot, *sizes), large = costs(1), costs(2**20)
    assert large[:2] == (waits, snapshot)
    assert list(large[2:]) == pytest.approx(sizes, abs=2**16)
