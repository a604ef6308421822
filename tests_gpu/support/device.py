"""What a test needs of CUDA. In a rehearsal on the CPU, nothing is queued, so a stall does nothing."""

import pytest
import torch

from tests.support.releases import DEVICE

needs_cuda = pytest.mark.impossible(reason=None if DEVICE == "cuda" else "only CUDA can show it")


def stall():
    """Holds the current stream up for about a fifth of a second, which is many steps. The host goes straight on."""
    if DEVICE == "cuda":
        torch.cuda._sleep(400_000_000)
