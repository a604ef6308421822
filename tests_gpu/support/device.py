"""What a test needs of its device."""

import pytest
import torch

from tests.support import standin
from tests.support.releases import DEVICE

needs_cuda = pytest.mark.impossible(reason=None if DEVICE == "cuda" else "only CUDA can show it")


def needs_a_real_gpu(for_what):
    return pytest.mark.impossible(reason=f"the stand-in device has no {for_what}" if standin.is_installed() else None)


def stall():
    """Holds the current stream up for about a fifth of a second, which is many steps. The host goes straight on."""
    torch.cuda._sleep(400_000_000)
