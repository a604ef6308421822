"""A bad argument is named, and a number may come as YAML reads it."""

import pytest

import lightning_ballast as lb


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lb.EMA(1.0), "`decay`.*below 1; got 1.0"),
        (lambda: lb.EMA(float("nan")), "`decay`.*got nan"),
        (lambda: lb.EMA("slow"), "`decay`.*got 'slow'"),
        (lambda: lb.EMA(every_n_steps=0), "`every_n_steps`.*at least 1; got 0"),
        (lambda: lb.EMA(start_step=1.5), "`start_step` must be a whole number"),
        (lambda: lb.EMA(start_step=True), "`start_step`.*got True"),
        (lambda: lb.EMA(placement="rank1"), "'sharded', 'rank0'; got 'rank1'"),
        (lambda: lb.EMA(buffers=True), "'average', 'copy'; got True"),
        (lambda: lb.EMA(device="gpu"), "`device`.*got 'gpu'"),
        (lambda: lb.EMA(device="meta"), "`device`.*got 'meta'"),
        (lambda: lb.EMA(pin_memory="no"), "True or False; got 'no'"),
        (lambda: lb.EMA(exclude=[3]), r"`exclude`.*got \[3\]"),
        (lambda: lb.GradientClip(0), "`max_norm`.*above 0; got 0"),
        (lambda: lb.GradientClip("auto"), "'adaptive', 'zscore', 'percentile'.*got 'auto'"),
        (lambda: lb.GradientClip(None), "got None"),
        (lambda: lb.rules.HalfLife(-1), "`steps`.*got -1"),
        (lambda: lb.rules.PercentileNorm(101), "at most 100; got 101"),
        (lambda: lb.rules.AdaptiveNorm(window=0), "`window`.*got 0"),
        (lambda: lb.rules.ZScoreNorm(smoothing=1), "`smoothing`.*got 1"),
        (lambda: lb.rules.ByValue(float("inf")), "`max_value`.*got inf"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        build()


def test_numbers_may_be_spelled_as_yaml_reads_them():
    ema = lb.EMA("999e-3", start_step="1e3", every_n_steps=10.0)
    assert (ema.rule.decay, ema.start_step, ema.every_n_steps) == (0.999, 1000, 10)
    assert lb.GradientClip("1e-1").rule == lb.rules.FixedNorm(0.1)
