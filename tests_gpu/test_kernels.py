"""The work of a step takes as many kernels for a deep model as for a shallow one."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.profiler import ProfilerActivity, profile

import lightning_ballast as lb
from lightning_ballast.devices import widest_float
from lightning_ballast.shardwise.gradients import multiply_tensors_
from tests.jobs.test_parity import check_against_plain_loop
from tests.shardwise.test_memory_formats import test_a_channels_last_model_keeps_its_format_across_a_resume  # noqa: F401
from tests.support import standin
from tests.support.convolutions import Convolutions
from tests.support.releases import DEVICE
from tests.support.running import assert_close, at, fit, on_engines

VIEWS = {"aten::as_strided", "aten::empty", "aten::empty_strided", "aten::select", "aten::view", "aten::reshape"}


def fallbacks_in_a_resumed_step(depth, rule, precision, folder):
    """The operators that foreach calls have run for single tensors. The optimizer is told to make no such call."""

    class Model(Convolutions):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3, foreach=False)

    def run(*more, **options):
        callbacks = [*more, lb.EMA(0.5), lb.GradientClip(rule), lb.NonFiniteGuard()]
        fit("single", Model(depth, normalised=True), callbacks, precision=precision, limit_val_batches=0, **options)

    run(ModelCheckpoint(folder, f"{depth}", every_n_train_steps=2), max_steps=2, enable_checkpointing=True)
    profiler = profile(activities=[ProfilerActivity.CPU])
    start, stop = at("on_train_start", lambda *_: profiler.start()), at("on_train_end", lambda *_: profiler.stop())
    run(start, stop, ckpt_path=folder / f"{depth}.ckpt")
    calls = [event for event in profiler.events() if event.name.startswith("aten::_foreach")]
    assert any(event.name == "aten::_foreach_lerp_" for event in calls)
    return [inner.name for event in calls for inner in event.cpu_children if inner.name not in VIEWS]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true"])
@pytest.mark.parametrize("rule", [1e-3, lb.rules.ByValue(1e-3)], ids=str)
def test_no_foreach_call_falls_back_to_one_kernel_for_each_tensor(rule, precision, tmp_path):
    shallow, deep = (fallbacks_in_a_resumed_step(depth, rule, precision, tmp_path) for depth in (2, 8))
    # The stand-in has no other way than one call for each tensor, so a rehearsal shows that this measure sees it.
    assert (len(deep) == len(shallow)) != standin.is_installed(), sorted(set(deep))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)], ids=str)
@pytest.mark.parametrize("factor", [0.3, 1e-8])
def test_a_factor_keeps_the_precision_of_16_bit_gradients(dtype, tolerance, factor):
    gradients = [torch.tensor([40_000.0, -30_000.0], dtype=dtype, device=DEVICE) for _ in range(2)]
    expected = gradients[0].cpu().double() * factor
    multiply_tensors_(gradients, torch.tensor(factor, dtype=widest_float(torch.device(DEVICE)), device=DEVICE))
    assert_close([gradient.cpu() / expected for gradient in gradients], [torch.ones(2)] * 2, tolerance)


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_fp16_with_fused_adamw(engine):
    check_against_plain_loop(engine, optimizer="fused", loss_scale=256, tolerance=0.005)
