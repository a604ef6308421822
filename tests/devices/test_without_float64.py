"""MPS, which a Mac's Trainer picks by itself, has no float64."""

import pytest
import torch
import torchmetrics

import lightning_ballast as lb
from tests.support import small
from tests.support.devices import on_devices
from tests.support.releases import DEVICE
from tests.support.running import assert_close


@on_devices("mps")
def test_statistics_are_fitted():
    small.fit(small.Small(), [normalizer := lb.InputNormalizer({0: "fit"})])
    x = small.data().dataset.tensors[0]
    assert_close(normalizer.transform.to(DEVICE)([x.to(DEVICE)])[0], (x - x.mean(0)) / x.std(0, correction=0))


@on_devices("cpu", "mps")
def test_a_scaler_is_made_moved_and_loaded_with_no_loss_of_precision():
    with torch.device(DEVICE):
        scaler = lb.FieldScaler([1.0, 2.0], 0.1)
    torch.nn.Sequential(scaler).to(DEVICE).load_state_dict({"0.mean": torch.ones(2).double(), "0.std": scaler.std})
    assert scaler(torch.full((2,), 5.0, device=DEVICE)).tolist() == [40, 40]
    assert scaler.std.item() == 0.1


@on_devices("cuda")
def test_a_scaler_is_made_on_the_default_device():
    """DDP sends each buffer from where it lies, and NCCL takes none from the host."""
    with torch.device(DEVICE):
        assert [each.device.type for each in lb.FieldScaler(1.0, 2.0).buffers()] == [DEVICE] * 2


@on_devices("cuda")
def test_a_scaler_keeps_its_values_in_a_model_that_is_made_empty():
    with torch.device("meta"):
        model = torch.nn.Sequential(lb.FieldScaler([1.0, 2.0], 0.5), torch.nn.Linear(2, 2))
    assert model.to_empty(device=DEVICE)[0](torch.full((2,), 5.0, device=DEVICE)).tolist() == [8, 6]


class Logging(small.Small):
    """It logs in the widest float of its device."""

    def __init__(self):
        super().__init__(total=torchmetrics.SumMetric, every=torchmetrics.CatMetric)

    def training_step(self, batch, index):
        one = torch.ones((), device=self.device, dtype=torch.float64 if self.device.type == "cpu" else torch.float32)
        self.total.sum_value = self.total.sum_value.to(one)
        self.total.update(one)
        self.every.update(one)
        self.every.value[-1] = one.reshape(1)
        self.log("steps", one, on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(batch, index)


@on_devices("mps")
def test_a_run_from_another_device_goes_on(tmp_path):
    def run(device, *more, **options):
        callbacks = [lb.ExactResume(3), lb.GradientClip(), lb.SpikeRollback(), lb.InputNormalizer({0: "fit"}), *more]
        trainer = small.fit(model := Logging(), callbacks, device=device, loader=small.data(shuffle=True), **options)
        counts = [trainer.callback_metrics["steps"], model.total.compute(), model.every.compute().sum()]
        assert [count.item() for count in counts] == [12] * 3
        return model.validation_losses

    expected = run("cpu", small.saving_every(5, tmp_path))
    assert run(DEVICE, ckpt_path=tmp_path / "5.ckpt") == pytest.approx(expected, rel=1e-4)
