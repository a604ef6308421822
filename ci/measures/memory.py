"""The memory that a stretch of code adds, at its peak. On the CPU this needs Linux."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_M_MMAP_THRESHOLD = -3


def return_freed_memory():
    """Or glibc would keep it, and hide later allocations in it."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)


class Peak:
    """In MiB, from its creation to the call of `added`."""

    def __init__(self, cuda=False):
        gc.collect()
        self.cuda = cuda
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self.start = torch.cuda.memory_allocated() / 2**20 if cuda else status("VmRSS")

    def added(self):
        return (torch.cuda.max_memory_allocated() / 2**20 if self.cuda else status("VmHWM")) - self.start


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
