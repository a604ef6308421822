"""A name that selects nothing is an error that suggests others."""

import pytest

import lightning_ballast as lb
from tests.strategy.test_refusals import check_refused
from tests.support.models import Net
from tests.support.running import on_engines


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ("net.block", "Did you mean 'net.blocks'"),
        ("head", "Did you mean 'net.tokens.head'"),
        ("zzz*", "top-level names are 'net'"),
        ("net", "nothing to average"),
    ],
)
@on_engines("single", "fsdp1")
def test_names_that_select_nothing_or_everything(engine, exclude, message):
    check_refused(engine, message, Net(), lb.ConfigurationError, lb.EMA(exclude=exclude))
