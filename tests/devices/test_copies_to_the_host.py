"""An offloaded average and a snapshot hold the values of their own moment, whatever is written afterwards."""

import gc
from contextlib import contextmanager

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.shardwise.offload import Offload
from tests.support import small, standin
from tests.support.devices import on_devices
from tests.support.faulty import SPIKE, FaultyRamp
from tests.support.models import Ramp, filled
from tests.support.running import assert_close, at, fit, full_weights, saved_average


@contextmanager
def card(*, has_room):
    """Without room, the run has already needed all of the card's memory once."""
    with standin.with_free_memory(2**20):
        torch.cuda.reset_peak_memory_stats()
        if not has_room:
            torch.empty(2**20, dtype=torch.uint8, device="cuda")
        yield


def halving(model, moment):
    """Halves the weights through an alias of `.data`, which nothing can watch. Returns the callbacks that it needs."""
    aliases = []
    keep = at("on_train_start", lambda _, module: aliases.append(module.body.w.data))

    def halve(*_):
        aliases[0].mul_(0.5)

    if moment == "forward":
        model.body.register_forward_pre_hook(halve)
        return [keep]
    return [keep, at(moment, halve)]


@on_devices("cuda")
@pytest.mark.parametrize(("moment", "has_room"), [("on_train_batch_start", True), ("forward", False)])
def test_a_write_does_not_reach_an_offloaded_average(moment, has_room):
    model, ema = Ramp(4), lb.EMA(0.5, device="cpu")
    with card(has_room=has_room):
        fit("single", model, [ema, *halving(model, moment)], limit_val_batches=0)
    weight = average = 0
    for _ in range(4):
        weight = weight / 2 + 1
        average = (average + weight) / 2
    assert_close(saved_average(ema), {"body.w": filled(average)}, 0)


@on_devices("cuda")
@pytest.mark.parametrize(("moment", "has_room"), [("on_train_batch_start", False), ("forward", True)])
def test_a_write_does_not_reach_a_snapshot(moment, has_room):
    model, rollback = FaultyRamp(4, faults={3: SPIKE}), lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1)
    with card(has_room=has_room):
        trainer = fit("single", model, [rollback, *halving(model, moment)], limit_val_batches=0)
    assert_close(full_weights(trainer), {"body.w": filled(1 / 2 + 1)}, 0)


class CopiesBesideTheStep(torch.overrides.TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._foreach_copy_ and torch.cuda.current_stream() != torch.cuda.default_stream():
            self.nbytes += sum(target.nbytes for target in args[0])
        return function(*args, **kwargs or {})


@on_devices("cuda")
@pytest.mark.parametrize(("free", "beside"), [(8000, 4000), (4000, 2000), (0, 0)])
def test_what_fits_in_half_of_the_spare_memory_is_copied_beside_the_step(free, beside):
    sources = [torch.full((250,), float(value), device="cuda") for value in range(4)]
    targets, offload = [torch.empty(250, pin_memory=True) for _ in sources], Offload()
    torch.cuda.reset_peak_memory_stats()
    with standin.with_free_memory(free), standin.host_waits() as waits, CopiesBesideTheStep() as copies:
        offload.start(targets, sources)
    torch._foreach_zero_(sources)
    offload.wait()
    assert (copies.nbytes, waits) == (beside, {})
    assert_close(targets, [filled(value, 250) for value in range(4)], 0)


@on_devices("cuda")
def test_memory_in_torchs_cache_is_not_spare(monkeypatch):
    """It lies in pieces that the next step needs again, even if the run's tensors have never filled it at once."""
    source, target, offload = torch.ones(250, device="cuda"), torch.empty(250, pin_memory=True), Offload()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2**40))
    for figure in ("memory_reserved", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, figure, lambda device: 2**40)
    with CopiesBesideTheStep() as copies:
        offload.start([target], [source])
    offload.wait()
    assert copies.nbytes == 0
    assert_close(target, filled(1, 250), 0)


def unknown(device):
    raise RuntimeError("This allocator keeps no figures.")


@on_devices("cuda")
@pytest.mark.parametrize("figures", [lambda device: (2**40, 2**40), unknown], ids=["too high", "unknown"])
def test_the_copy_does_not_depend_on_the_figures_of_free_memory(figures, monkeypatch):
    source, target, offload = torch.ones(250, device="cuda"), torch.empty(250, pin_memory=True), Offload()
    monkeypatch.setattr(torch.cuda, "mem_get_info", figures)
    with standin.with_free_memory(0):
        offload.start([target], [source])
    offload.wait()
    assert_close(target, filled(1, 250), 0)


@on_devices("cuda")
def test_one_batch_of_copies_may_come_from_several_cards():
    sources = [torch.ones(2, device=device) for device in ("cuda:0", "cuda:1", "cpu")]
    targets, offload, seen = [torch.empty(2, pin_memory=True) for _ in sources], Offload(), []
    offload.start(targets, sources, lambda: seen.extend(torch.cat(targets).tolist()))
    offload.wait()
    assert seen == [1] * 6


@on_devices("cuda")
def test_an_offloaded_average_of_a_model_that_is_not_on_the_current_card():
    model, ema = torch.nn.Linear(1, 1, bias=False, device="cuda:1"), lb.EMA(0.5, device="cpu")
    torch.nn.init.zeros_(model.weight)
    with lb.Loop(model, torch.optim.SGD(model.parameters(), 1), [ema]) as loop:
        for _ in range(4):
            with loop.step():
                loop.backward(-model.weight.sum())
        assert torch.cuda.current_device() == 0
        assert saved_average(ema)["weight"].item() == 3.0625


@on_devices("cuda")
@pytest.mark.parametrize("make", [lb.SpikeRollback, lambda: lb.EMA(device="cpu")], ids=["rollback", "average"])
def test_no_pinned_memory_stays_in_torchs_cache(make):
    gc.collect()
    torch.accelerator.empty_host_cache()
    before = standin.pinned_bytes()
    callback, sizes = make(), []
    small.fit(small.Small(), [callback, at("on_train_end", lambda *_: sizes.append(standin.pinned_bytes()))])
    assert sizes[0] > standin.pinned_bytes() == before
