"""EMA and clipping together give the plain loop's numbers on every engine."""

import itertools

import pytest
import torch

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Net
from tests.support.running import (
    ALL_SETUPS,
    HALF_VARIANTS,
    Metrics,
    assert_close,
    fit,
    full_weights,
    on_engines,
    saved_average,
)


def check_against_plain_loop(engine, *, steps=6, optimizer="sgd", tolerance=1e-5, accumulate=1, **options):
    divisor = accumulate if engine.startswith("zero") else 1
    expected = plain.train(
        steps, optimizer=optimizer, threshold=plain.adaptive(), accumulate=accumulate, loss_divisor=divisor
    )
    model, ema, metrics = Net(steps * accumulate, optimizer), lb.EMA(0.5), Metrics()
    options = {"val_check_interval": 2 * accumulate, "num_sanity_val_steps": 1, **options}
    trainer = fit(
        engine, model, [ema, lb.GradientClip()], logger=metrics, accumulate_grad_batches=accumulate, **options
    )

    assert 0 < sum(expected.clipped) < steps or divisor > 1
    assert_close(full_weights(trainer), expected.weights, tolerance)
    assert_close(saved_average(ema), expected.average, tolerance)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True), tolerance * (1 if tolerance < 1e-4 else 4))
    assert metrics["grad_norm"] == pytest.approx(expected.norms, rel=tolerance)
    assert metrics["max_grad_norm"] == pytest.approx(expected.thresholds, rel=tolerance)
    fractions = [count / step for step, count in enumerate(itertools.accumulate(expected.clipped), 1)]
    assert metrics["grad_clip_fraction"] == pytest.approx(fractions, rel=max(tolerance, 1e-6))
    return ema


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@on_engines(*ALL_SETUPS)
def test_fp32(engine, optimizer):
    check_against_plain_loop(engine, optimizer=optimizer)


@on_engines(*ALL_SETUPS)
def test_accumulation(engine):
    check_against_plain_loop(engine, steps=4, accumulate=3)


@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3", ranks=3)
def test_three_ranks(engine):
    check_against_plain_loop(engine)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@on_engines(*ALL_SETUPS, *HALF_VARIANTS)
def test_bf16(engine, precision):
    # bf16 has 8 bits, and the weights reach 2.7: one rounding is up to 0.008, and six steps add up.
    ema = check_against_plain_loop(engine, precision=precision, tolerance=0.03)
    assert {tensor.dtype for tensor in saved_average(ema).values()} == {torch.float32}


@on_engines(*ALL_SETUPS)
def test_fp16_with_loss_scaling(engine):
    check_against_plain_loop(engine, loss_scale=256, tolerance=0.004)  # three more bits than bf16
