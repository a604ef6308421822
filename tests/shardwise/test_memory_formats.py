"""An average lies in memory as its weights do. With other strides, CUDA would update it one tensor at a time."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from tests.support.convolutions import Convolutions, plain_average
from tests.support.running import assert_close, at, fit, on_engines, saved_average


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-true", 0.01)])
@on_engines("single", "ddp")
def test_a_channels_last_model_keeps_its_format_across_a_resume(engine, precision, tolerance, tmp_path):
    saver, ema, strides = ModelCheckpoint(tmp_path, "stop", every_n_train_steps=2), lb.EMA(0.5), []

    def look(trainer, module):
        for name, part in ema._state.average.parts.items():
            if part.values.numel():
                strides.append((part.values.stride(), module.get_parameter(name).stride()))

    options = {"precision": precision, "limit_val_batches": 0}
    fit(engine, Convolutions(), [lb.EMA(0.5), saver], max_steps=2, enable_checkpointing=True, **options)
    fit(engine, Convolutions(), [ema, at("on_train_end", look)], ckpt_path=tmp_path / "stop.ckpt", **options)
    assert (36, 1, 12, 4) in dict(strides)
    assert all(of_average == of_weight for of_average, of_weight in strides)
    assert_close(saved_average(ema), plain_average(4), tolerance)


@on_engines("tp")
def test_a_channels_last_model_resumes_from_one_file_under_tensor_parallelism(engine, tmp_path):
    saver, ema = ModelCheckpoint(tmp_path, "stop", every_n_train_steps=2), lb.EMA(0.5)
    fit(engine, Convolutions(), [lb.EMA(0.5), saver], max_steps=2, enable_checkpointing=True, limit_val_batches=0)
    fit(engine, Convolutions(), [ema], ckpt_path=tmp_path / "stop.ckpt", limit_val_batches=0)
    assert_close(saved_average(ema), plain_average(4), 1e-6)


def test_a_weight_that_is_a_view_with_gaps_is_averaged():
    model, ema = Convolutions(), lb.EMA(0.5)
    weight = model.layers[0].weight
    weight.data = torch.stack([weight.data] * 2, dim=-1)[..., 0]
    fit("single", model, [ema], limit_val_batches=0)
    assert_close(saved_average(ema), plain_average(4), 1e-6)
