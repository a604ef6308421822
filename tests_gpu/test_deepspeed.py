"""DeepSpeed's own optimizers, which it compiles on first use, and its checkpoint writers."""

from torch.profiler import ProfilerActivity, profile

import lightning_ballast as lb
from ci.measures.compiled_optimizers import Compiled, check
from tests.strategy.test_refusals import test_deepspeeds_decoupled_checkpoint_writers  # noqa: F401
from tests.support.running import at, fit, on_engines
from tests_gpu.support.device import needs_a_real_gpu


@needs_a_real_gpu("FusedAdam")
@on_engines("zero2", "zero3")
def test_fused_adam_equals_the_plain_loop(engine):
    check("FusedAdam", engine, "32-true")


@needs_a_real_gpu("FusedAdam")
@on_engines("zero2", "zero3")
def test_a_freeze_makes_fused_adam_copy_nothing(engine):
    def clones(*callbacks):
        profiler = profile(activities=[ProfilerActivity.CPU])
        start = at("on_before_optimizer_step", lambda trainer, _: trainer.global_step == 2 and profiler.start())
        stop = at("on_train_batch_end", lambda trainer, _: trainer.global_step == 3 and profiler.stop())
        fit(engine, Compiled(3, "FusedAdam"), [start, stop, *callbacks])
        return sum(event.name == "aten::clone" for event in profiler.events())

    assert clones(lb.LayerFreezer({"net.blocks": [1, 5]})) == clones()
