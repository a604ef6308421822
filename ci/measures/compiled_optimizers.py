"""DeepSpeed's own optimizers against the plain loop. They need a C++ compiler, so the suite leaves them out."""

import torch

import lightning_ballast as lb
from ci.measures.fitting import quietly
from lightning_ballast.testing import Workers
from tests.callbacks.freezing.test_layer_freezer import SCHEDULE, frozen
from tests.support import plain_recovery
from tests.support.faulty import NAN, SPIKE, FaultyNet
from tests.support.running import assert_close, at, fit, full_weights

SETUPS = {"DeepSpeedCPUAdam": ("zero2-offload", "zero3-offload"), "FusedAdam": ("zero2", "zero3")}
TOLERANCES = {"32-true": 1e-5, "bf16-true": 0.03}


class Compiled(FaultyNet):
    def configure_optimizers(self):
        from deepspeed.ops import adam

        groups = super().configure_optimizers().param_groups
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in groups]
        return getattr(adam, self.optimizer_kind)(groups, lr=0.01, eps=1e-4)


def check(optimizer, engine, precision):
    model, rollback = Compiled(8, optimizer, faults={1: NAN, 5: SPIKE}), {"snapshot_every": 2, "confirm_steps": 1}
    callbacks = [lb.EMA(0.5), lb.GradientClip(), lb.NonFiniteGuard(), lb.SpikeRollback(500, **rollback)]
    trainer = fit(engine, model, callbacks, precision=precision)
    expected = plain_recovery.train(8, skipped=[1], rolled_back=[5], clip=True)
    assert_close(full_weights(trainer), expected.weights, TOLERANCES[precision])
    assert_close(model.seen["validate"][-1], expected.output(averaged=True), TOLERANCES[precision])

    seen = []
    look = at("on_train_batch_end", lambda trainer, _: seen.append(full_weights(trainer)["net.blocks.0.up.weight"]))
    fit(engine, Compiled(5, optimizer), [lb.LayerFreezer({"net.blocks.0": [2, 3]}), look], precision=precision)
    assert list(map(torch.equal, seen, seen[1:])) == [False, True, True, False]

    trainer = fit(engine, Compiled(7, optimizer), [lb.LayerFreezer(SCHEDULE)], precision=precision)
    assert_close(full_weights(trainer), plain_recovery.train(7, frozen=frozen).weights, TOLERANCES[precision])


def compiled_optimizers(folder):
    with Workers(2, timeout=None, collective_timeout=300) as workers:
        for optimizer, engines in SETUPS.items():
            for engine in engines:
                for precision in TOLERANCES:
                    workers.run(quietly, check, optimizer, engine, precision)
                    print(f"{optimizer}, {engine}, {precision}: equals the plain loop", flush=True)
