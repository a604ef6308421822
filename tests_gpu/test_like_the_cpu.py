"""An ordinary job with each callback gives on the device what it gives on the CPU. MPS can run these too."""

import re
import runpy
from functools import partial

import pytest
import torch

import lightning_ballast as lb
from tests.support import ROOT
from tests.support.faulty import NAN
from tests.support.releases import DEVICE
from tests.support.running import at, on_engines
from tests.support.small import Small, block, data, fit, saving_every, state_of

SPIKE = 1e5


class Regularized(Small):
    def loss(self, x, y):
        return super().loss(x, y) + self.embedding_cache["net.0"].square().mean()


class Scaled(Small):
    def __init__(self):
        super().__init__({4: NAN, 7: SPIKE}, scaler=lambda: lb.FieldScaler(1.0, 2.0))

    def loss(self, x, y):
        return super().loss(self.scaler(x), y)


def rolling_back(**options):
    return lb.SpikeRollback(500, snapshot_every=2, confirm_steps=1, **options)


def clamping():
    return at("on_train_batch_start", lambda _, model: model.net[4].weight.data.clamp_(-0.1, 0.1))


RULES = {rule: rule for rule in ("adaptive", "zscore", "percentile", "per_tensor")}
RULES |= {"norm": 0.1, "value": lb.rules.ByValue(0.01)}
WITH_A_NAN, WITH_A_SPIKE = partial(Small, {4: NAN}), partial(Small, {7: SPIKE})
JOBS = {
    "no callback": (Small, list),
    "EMA": (Small, lambda: [lb.EMA(0.5), clamping()]),
    "EMA on the host": (Small, lambda: [lb.EMA(0.5, device="cpu"), clamping()]),
    "EMA unpinned": (Small, lambda: [lb.EMA(0.5, device="cpu", pin_memory=False, placement="rank0")]),
    "EMATeacher": (
        partial(Small, teacher=lambda: block().requires_grad_(False)),
        lambda: [lb.EMATeacher("net", decay=0.5, total_steps=24, buffers="average")],
    ),
    **{f"GradientClip {name}": (Small, lambda rule=rule: [lb.GradientClip(rule)]) for name, rule in RULES.items()},
    "LayerStats": (Small, lambda: [lb.LayerStats(2)]),
    "LayerFreezer": (Small, lambda: [lb.LayerFreezer({"net.0": [2, 5], "net.2": 4})]),
    "InputNormalizer": (Small, lambda: [lb.InputNormalizer({0: "fit", 1: 2.0})]),
    "FieldScaler": (Scaled, lambda: [lb.EMA(0.5), lb.NonFiniteGuard(), rolling_back(), lb.ExactResume(3)]),
    "watchers": (Small, lambda: [lb.ReplicaCheck(2), lb.Watchdog(), lb.Preemption("stops"), lb.UnusedParameters()]),
    "NonFiniteGuard": (WITH_A_NAN, lambda: [lb.NonFiniteGuard(), lb.BlackBox("recordings")]),
    "NonFiniteGuard fused": (partial(WITH_A_NAN, fused=True), lambda: [lb.NonFiniteGuard()]),
    "SpikeRollback": (WITH_A_SPIKE, lambda: [rolling_back(), lb.EMA(0.5), lb.GradientClip(), clamping()]),
    "SpikeRollback folder": (WITH_A_SPIKE, lambda: [rolling_back(folder="snapshots"), lb.EMA(0.5, device="cpu")]),
    "EmbeddingCache": (Regularized, lambda: [lb.EmbeddingCache("net.0")]),
    "EmbeddingCache on the host": (Regularized, lambda: [lb.EmbeddingCache("net.0", to_cpu=True)]),
}


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Calls a function with each of the two devices, in a folder of its own."""

    def result_on(device, function):
        (tmp_path / device).mkdir()
        monkeypatch.chdir(tmp_path / device)
        return function(device)

    def compare(function):
        found, expected = (result_on(device, function) for device in (DEVICE, "cpu"))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_dtype=False)

    return compare


@pytest.mark.parametrize("job", JOBS)
def test_a_run_and_its_resume(job, compare):
    def run(device):
        model, callbacks = (make() for make in JOBS[job])
        trainer = fit(model, callbacks, device=device)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        trainer.save_checkpoint("end.ckpt")
        fit(model, callbacks, device=device, ckpt_path="end.ckpt", max_epochs=2)
        return state_of(model), model.validation_losses, metrics

    compare(run)


def test_the_readmes_example_finds_the_device_by_itself(tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(source.replace("L.Trainer(", "L.Trainer(devices=1, "))
    assert runpy.run_path("example.py")["trainer"].strategy.root_device.type == DEVICE
    weights = torch.load(lb.latest_checkpoint("runs/line"), "cpu")["state_dict"]
    assert [value.item() for value in weights.values()] == pytest.approx([3, 1], abs=0.1)


@pytest.mark.parametrize("kept_on", [None, "cpu"])
def test_an_average_that_is_rebuilt_afterwards(kept_on, compare):
    def run(device):
        averaging = lb.PostHocEMA("snapshots", snapshot_every=3, device=kept_on)
        fit(Small(), [averaging], device=device).save_checkpoint("end.ckpt")
        return lb.load_averaged("end.ckpt", sigma_rel=0.08)

    compare(run)


def test_the_average_once_lightning_has_moved_the_model_to_the_host(compare):
    def run(device):
        model, ema, other = Small(), lb.EMA(0.5), Small()
        trainer = fit(model, [ema], device=device)
        with ema.averaged():
            inside = state_of(model)
        ema.copy_to(other)
        trainer.validate(model, data(2), verbose=False)
        return inside, state_of(other), model.validation_losses

    compare(run)


def test_a_loop_and_its_resume(compare):
    def run(device, folder=None):
        model, ema = Small({4: NAN, 8: SPIKE}).to(device), lb.EMA(0.5)
        callbacks = [ema, lb.GradientClip(), lb.NonFiniteGuard(), rolling_back()]
        with lb.Loop(model, model.configure_optimizers(), callbacks) as loop:
            loop.load(folder)
            for index, batch in list(enumerate(data()))[loop.global_step :]:
                with loop.step():
                    loop.backward(model.training_step([each.to(device) for each in batch], index))
                if index == 2:
                    loop.save("loop")
            with ema.averaged():
                return state_of(model)

    compare(lambda device: (run(device), run(device, "loop")))


def test_a_run_that_moves_to_the_other_device(compare):
    def callbacks():
        return [lb.ExactResume(3), lb.EMA(0.5), lb.GradientClip(), lb.SpikeRollback(), lb.InputNormalizer({0: 2.0})]

    def run(device):
        fit(Small(), callbacks(), device=device, loader=data(shuffle=True), max_steps=5).save_checkpoint("5.ckpt")
        other = "cpu" if device == DEVICE else DEVICE
        fit(model := Small(), callbacks(), device=other, loader=data(shuffle=True), ckpt_path="5.ckpt")
        return state_of(model), model.validation_losses

    compare(run)


def test_a_resume_with_dropout_and_workers_is_exact(tmp_path):
    def run(**options):
        model, loader = Small(dropout=0.3), data(shuffle=True, num_workers=1, pin_memory=DEVICE == "cuda")
        callbacks = [lb.ExactResume(3), lb.EMA(0.5), lb.GradientClip(), saving_every(5, tmp_path)]
        fit(model, callbacks, loader=loader, max_epochs=2, **options)
        return state_of(model)

    torch.testing.assert_close(run(), run(ckpt_path=tmp_path / "5.ckpt"), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_a_nan_in_16_bit_is_survived(precision):
    """Each device rounds in its own way, so there is nothing to compare with."""
    callbacks = [guard := lb.NonFiniteGuard(), lb.EMA(0.5), lb.GradientClip(), lb.SpikeRollback(), lb.BlackBox()]
    fit(model := WITH_A_NAN(), [*callbacks, lb.LayerStats(2), lb.StepTimer(2)], precision=precision)
    assert guard.num_skipped >= 1
    assert all(weight.isfinite().all() for weight in model.parameters())


@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
def test_every_callback_with_a_nan_a_rollback_and_a_resume(engine, tmp_path):
    def run(**options):
        callbacks = [rollback := rolling_back(), saving_every(5, tmp_path), lb.ExactResume(3), lb.GradientClip()]
        callbacks += [lb.EMA(0.5, device="cpu"), lb.PostHocEMA(tmp_path / "snapshots", snapshot_every=4)]
        callbacks += [lb.NonFiniteGuard(), lb.BlackBox(), lb.LayerStats(2), lb.StepTimer(2), lb.ReplicaCheck(2)]
        callbacks += [lb.UnusedParameters(), lb.InputNormalizer({0: "fit"}), lb.LayerFreezer({"net.0": [1, 2]})]
        callbacks += [lb.Watchdog(), lb.Preemption(tmp_path / "stops")]
        model, loader = Small({3: NAN, 8: SPIKE}), data(24, shuffle=True)
        fit(model, callbacks, engine=engine, loader=loader, use_distributed_sampler=True, **options)
        assert rollback.num_rollbacks == 1
        return model.validation_losses

    assert run() == run(ckpt_path=tmp_path / "5.ckpt")
