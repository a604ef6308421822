"""A `kill -9` at any moment of a save costs only the steps since the one before. ci/endurance tries many more."""

import pytest

from tests.callbacks.checkpoints.killing import check_kills
from tests.support.releases import needs_fsdp2


@needs_fsdp2
@pytest.mark.slow
def test_on_a_disk(tmp_path):
    check_kills("fsdp2", tmp_path, ["write", "swap"])


@pytest.mark.slow
def test_in_a_bucket(bucket):
    check_kills("zero2", f"{bucket.url}/run", ["staging", "deletion"], bucket=bucket)
