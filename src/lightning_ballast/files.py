"""Writing to disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor


@contextmanager
def replacing(path: Path, partial: Path) -> Iterator[None]:
    """The block writes `partial`, on the same disk. `path` then appears whole, or stays as it was."""
    try:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it: safetensors makes its files private
        yield
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the host."""
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
