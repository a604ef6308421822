"""How often a step makes the host wait for the device, and whose time the timer counts."""

import warnings

import pytest
import torch

import lightning_ballast as lb
from tests.support.models import Net
from tests.support.running import at, fit
from tests_gpu.support.device import needs_cuda, stall

pytestmark = needs_cuda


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
def test_all_callbacks_make_it_wait_once(options, tmp_path):
    callbacks = [lb.EMA(), lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback(), lb.StepTimer(2)]
    callbacks += [lb.BlackBox(), lb.LayerStats(), lb.Preemption(tmp_path), lb.ReplicaCheck(), lb.Watchdog()]
    assert waits_in_a_step(callbacks, **options) == waits_in_a_step([], **options) + 1


def test_the_timer_counts_the_devices_time_and_not_the_hosts():
    timer, model = lb.StepTimer(2), Net()
    model.net.register_forward_hook(lambda *_: stall())
    fit("single", model, [timer])
    assert max(timer.timings.seconds, key=timer.timings.seconds.get) == "forward"
