"""Quantized weights, tables and memory banks are buffers, and may fill much of a card."""

import gc

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.strategy.large_buffers import LargeBuffers
from tests.support import small, standin
from tests.support.devices import on_devices
from tests.support.faulty import NAN, SPIKE
from tests.support.running import assert_close, at, on_engines, saved_average, saving_on_exception

ROWS = 2**18


class Bank(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(ROWS, dtype=torch.int32))


class Banking(small.Small):
    """From the batch `first_write` on, each one marks its own row, through `.data`."""

    def __init__(self, first_write, faults=(), fails_at=None):
        super().__init__(faults, bank=Bank)
        self.first_write, self.fails_at = first_write, fails_at

    def training_step(self, batch, index):
        if index >= self.first_write:
            self.bank.rows.data[index].add_(1)
        if index == self.fails_at:
            raise RuntimeError("in mid-step")
        return super().training_step(batch, index)

    def marks(self):
        return [index for index, count in enumerate(self.bank.rows[:12].tolist()) for _ in range(count)]


def protection():
    return [lb.ExactResume(), lb.NonFiniteGuard(), lb.SpikeRollback(500, snapshot_every=4, confirm_steps=1)]


def copies_at_the_peak(model, callbacks, **options):
    """Beside the buffer itself."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    small.fit(model, callbacks, **options)
    return (torch.cuda.max_memory_allocated() - before) / (4 * ROWS) - 1


@on_devices("cuda")
def test_a_buffer_that_never_changes_has_no_copy_on_the_device():
    callbacks = [*protection(), lb.LayerFreezer(["bank"]), lb.BlackBox(), lb.EMA()]
    assert copies_at_the_peak(Banking(99, {3: NAN, 9: SPIKE}), callbacks) == pytest.approx(0, abs=0.1)


@on_devices("cuda")
def test_nor_has_it_an_average_there_in_a_run_or_in_its_resume(tmp_path):
    for path in (None, tmp_path / "6.ckpt"):
        (model := Banking(99)).bank.rows = torch.ones(ROWS)
        callbacks = [ema := lb.EMA(), small.saving_every(6, tmp_path)]
        assert copies_at_the_peak(model, callbacks, ckpt_path=path) == pytest.approx(0, abs=0.1)
        assert saved_average(ema)["bank.rows"].unique().tolist() == [1]


@on_devices("cpu", "cuda")
@pytest.mark.parametrize("device", [None, "cpu"])
def test_its_average_moves_from_the_first_write_on(device):
    (model := Banking(5, {9: SPIKE})).bank.rows = torch.ones(ROWS)
    small.fit(model, [ema := lb.EMA(0.5, device=device), *protection()])
    applied = [5, 6, 7, 10, 11]
    expected = [2 - 0.5 ** (len(applied) - applied.index(row)) if row in applied else 1 for row in range(12)]
    assert saved_average(ema)["bank.rows"][:12].tolist() == expected


@on_devices("cuda")
def test_a_buffer_that_changes_has_one_copy_which_stays_on_the_device():
    assert copies_at_the_peak(Banking(0), protection()) == pytest.approx(1, abs=0.1)


@on_devices("cuda")
@pytest.mark.parametrize("first_write", [0, 99])
def test_each_look_at_the_buffers_makes_the_host_wait_once(first_write):
    counts = []
    with standin.host_waits() as waits:
        count = at("on_train_batch_end", lambda *_: counts.append(waits.total()))
        small.fit(Banking(first_write), [lb.ExactResume(), lb.NonFiniteGuard(), count])
    assert counts[7] - counts[6] == 3, waits  # The third is the guard's read of the loss.


@on_devices("cpu", "cuda")
@pytest.mark.parametrize("first_write", [0, 5, 6])
def test_a_skip_undoes_a_write_even_if_it_is_the_first(first_write):
    small.fit(model := Banking(first_write, {6: NAN}), protection())
    assert model.marks() == [index for index in range(first_write, 12) if index != 6]


@on_engines("ddp", "fsdp1", "fsdp2", "zero3")
def test_a_skip_undoes_it_under_the_engines_too(engine):
    small.fit(model := Banking(2, {2: NAN, 4: NAN}), protection(), engine=engine, limit_train_batches=6)
    assert model.marks() == [3, 5]


@on_devices("cpu", "cuda")
def test_a_skip_and_a_resume_each_go_back_to_their_own_moment(tmp_path):
    """A hook writes between the two, so one copy cannot serve both."""

    def run(model, **options):
        hook = at("on_train_batch_start", lambda _, module: module.bank.rows.data[-1].add_(1))
        saving = saving_on_exception(tmp_path, "failure")
        small.fit(model, [hook, *protection(), saving], **options)

    with pytest.raises(RuntimeError, match="in mid-step"):
        run(Banking(0, {2: NAN}, fails_at=6))
    run(resumed := Banking(0), ckpt_path=tmp_path / "failure.ckpt")
    assert resumed.marks() == [index for index in range(12) if index != 2]
    assert resumed.bank.rows[-1] == 12


@on_devices("cpu", "cuda", "mps")
def test_a_frozen_buffer_is_put_back():
    class Writing(Banking):
        def training_step(self, batch, index):
            self.bank.rows.add_(1)
            return super().training_step(batch, index)

    small.fit(model := Writing(99), [*protection(), lb.LayerFreezer({"bank": [0, 8]})])
    assert model.bank.rows.unique().tolist() == [3]


def swap(first, second):
    return lambda flat: flat.__setitem__([first, second], flat[[second, first]])


WRITES = {
    "a swap in a row": swap(0, 1),
    "a swap in a column": swap(0, 511),
    "a roll": lambda flat: flat.copy_(flat.roll(511)),
    "all signs": torch.Tensor.neg_,
    "the last element": lambda flat: flat[-1].zero_(),
}
FORMS = {
    "float64": lambda flat: flat,
    "transposed": lambda flat: flat.view(200, -1).T,
    "unaligned bytes": lambda flat: flat.view(torch.uint8)[3:],
    "with gaps": lambda flat: flat.view(torch.int32)[1::2],
    "conjugate": lambda flat: flat.view(torch.complex128).conj(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("form", FORMS)
def test_any_kind_of_write_is_noticed_in_any_form(form, write):
    flat = torch.randn(40_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    store, buffers = LargeBuffers(), {"table": FORMS[form](flat)}
    expected, copies = buffers["table"].clone(), store.copies_of(buffers)
    assert store.copies_of(buffers) == copies
    WRITES[write](flat)
    assert store.copies_of(buffers) != copies
    store.put_back(buffers, copies)
    assert_close(buffers["table"], expected, 0)


@on_devices("cuda")
def test_the_copy_leaves_the_device_when_its_buffer_has_stopped_changing():
    store, buffers = LargeBuffers(), {"table": torch.zeros(ROWS, device="cuda")}
    store.copies_of(buffers)
    buffers["table"].add_(1)
    places = [store.copies_of(buffers)["table"].values.device.type for _ in range(102)]
    assert places == ["cuda"] * 100 + ["cpu"] * 2
