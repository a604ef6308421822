"""What only CUDA shows."""

import pytest
import torch

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Net
from tests.support.running import assert_close, at, fit, on_engines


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


@pytest.mark.parametrize("rule", [1.0, "adaptive", "zscore", "percentile", lb.rules.ByValue(0.1)], ids=str)
def test_averaging_and_clipping_never_make_the_host_wait(rule):
    def sync_mode(mode):
        return lambda trainer, _: torch.cuda.set_sync_debug_mode(mode if trainer.global_step > 1 else "default")

    ema = lb.EMA()
    callbacks = [at("on_before_optimizer_step", sync_mode("error")), ema, lb.GradientClip(rule)]
    try:
        fit("single", Net(optimizer="sgd"), [*callbacks, at("on_train_batch_end", sync_mode("default"))])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ema.num_updates == 6
