"""What only CUDA shows."""

import warnings
from unittest.mock import patch

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.shardwise.offload import Offload
from lightning_ballast.testing import Workers
from tests.support import plain, plain_recovery
from tests.support.faulty import SPIKE, FaultyNet
from tests.support.models import Net
from tests.support.running import assert_close, at, fit, full_weights, on_engines, saved_average
from tests.test_all_together import check
from tests.test_parity import check_against_plain_loop


@pytest.mark.parametrize("pin_memory", [True, False])
@on_engines("single", "ddp", "fsdp2", "zero2")
def test_an_average_in_host_memory(engine, pin_memory):
    model, ema, kinds = Net(), lb.EMA(0.5, device="cpu", pin_memory=pin_memory), set()

    def look(trainer, module):
        parts = [part.values for part in ema._state.average.parts.values() if part.values.numel()]
        kinds.update((values.device.type, values.is_pinned()) for values in parts)

    fit(engine, model, [ema, at("on_train_end", look)], val_check_interval=3)
    assert kinds == {("cpu", pin_memory)}
    assert_close(model.seen["validate"][-1], plain.train(6).output(averaged=True))


@on_engines("single", "ddp", "fsdp2")
def test_no_step_overtakes_a_slow_copy_to_the_host(engine):
    start = Offload.start

    def late_start(offload, *args):
        offload._stream = offload._stream or torch.cuda.Stream()
        with torch.cuda.stream(offload._stream):
            torch.cuda._sleep(200_000_000)  # many steps long
        start(offload, *args)

    ema, rollback = lb.EMA(0.5, device="cpu"), lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1)
    for callback, rolled_back in ((ema, []), (rollback, [5])):  # apart, or one's wait would cover for the other
        with patch.object(Offload, "start", late_start):
            trainer = fit(engine, FaultyNet(7, faults=dict.fromkeys(rolled_back, SPIKE)), [callback])
        assert_close(full_weights(trainer), plain_recovery.train(7, rolled_back=rolled_back).weights)
    assert_close(saved_average(ema), plain_recovery.train(7).average)


def waits_in_a_step(callbacks, **options):
    """From the end of backward to the end of the batch, in the last of six steps."""
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def begin(trainer, module):
            caught.clear()
            torch.cuda.set_sync_debug_mode("warn")

        def end(trainer, module):
            torch.cuda.set_sync_debug_mode("default")
            counts.append(sum("synchroniz" in str(each.message) for each in caught))

        try:
            fit(
                "single",
                Net(optimizer="fused"),
                [at("on_after_backward", begin), *callbacks, at("on_train_batch_end", end)],
                **options,
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return counts[-1]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("rule", [1.0, "adaptive", "zscore", "percentile", lb.rules.ByValue(0.1)], ids=str)
def test_averaging_and_clipping_never_make_the_host_wait(rule, device):
    assert waits_in_a_step([lb.EMA(device=device), lb.GradientClip(rule), lb.StepTimer(2)]) == waits_in_a_step([])


@pytest.mark.parametrize("options", [{}, {"loss_scale": 256}], ids=["fp32", "fp16"])
def test_all_callbacks_make_it_wait_once(options):
    callbacks = [lb.EMA(), lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback(), lb.StepTimer(2)]
    assert waits_in_a_step(callbacks, **options) == waits_in_a_step([], **options) + 1


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_fp16_with_fused_adamw(engine):
    check_against_plain_loop(engine, optimizer="fused", loss_scale=256, tolerance=0.005)


def test_the_timer_counts_the_devices_time_and_not_the_hosts():
    timer, model = lb.StepTimer(2), Net()
    model.net.register_forward_hook(lambda *_: torch.cuda._sleep(200_000_000))  # the host goes straight on
    fit("single", model, [timer])
    assert max(timer.timings.seconds, key=timer.timings.seconds.get) == "forward"


def on_one_gpu(folder):
    twice = {"devices": 1, "strategy_options": {"parallel_devices": [torch.device("cuda", 0)] * 2}}
    check("ddp", folder, nans=[1], spikes=[5], windows={"net.blocks.0": [0, 3]}, order=0, resume_at=3, **twice)


def test_ddp_with_two_gloo_ranks_on_one_gpu(tmp_path):
    with Workers(2, backend="gloo", timeout=120) as workers:
        workers.run(on_one_gpu, tmp_path)
