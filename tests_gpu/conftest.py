"""Run by itself, as `pytest tests_gpu`: the device is chosen before the shared helpers are imported."""

import os

import pytest
import torch

os.environ.setdefault("BALLAST_TEST_DEVICE", "cuda")

from tests.support.plugin import pytest_pyfunc_call, pytest_sessionfinish  # noqa: F401


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
