"""The rules equal their formulas, for any input."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_ballast.rules import AdaptiveNorm, ConstantDecay, HalfLife, PercentileNorm, ZScoreNorm
from tests.support import plain

shapes = st.lists(st.lists(st.integers(0, 6), max_size=3).map(tuple), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (AdaptiveNorm(), plain.adaptive),
        (AdaptiveNorm(window=5), lambda: plain.adaptive(window=5)),
        (PercentileNorm(25, window=7), lambda: plain.percentile(25, 7)),
        (ZScoreNorm(), plain.zscore),
        (ZScoreNorm(warmup_steps=3, max_norm=20), lambda: plain.zscore(3, cap=20)),
    ],
    ids=repr,
)
@given(norms=st.lists(st.one_of(st.floats(0.5, 2), st.floats(1e-5, 1000)), min_size=30, max_size=40))
def test_thresholds_equal_the_formulas(rule, reference, norms):
    history, expected = rule.start(), reference()
    for norm in torch.tensor(norms, dtype=torch.float64):
        assert rule.threshold(history, norm).item() == pytest.approx(expected(norm.item()), rel=1e-6, abs=1e-6)
        history = rule.record(history, norm)


@given(st.floats(0, 0.9999), st.integers(1, 50))
def test_a_stride_keeps_the_horizon(decay, stride):
    assert ConstantDecay(decay).over(stride, stride) == pytest.approx(math.prod([decay] * stride))


@given(st.integers(1, 10_000))
def test_a_half_life_halves(steps):
    assert HalfLife(steps).over(steps, steps) == pytest.approx(0.5)
