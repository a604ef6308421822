"""Bytes in, windows of text out."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_ballast.errors import ConfigurationError

CONTEXT = 32
GLOBAL_BATCH = 24
_WINDOW = CONTEXT + 1
_PASSAGE = 4 * _WINDOW
_HELD_OUT_EVERY = 10
_VALIDATION_BATCHES = 20
_MOST_BYTES = 2**26
_ENOUGH_WINDOWS = 100_000
_FEWEST_BYTES = GLOBAL_BATCH * _WINDOW * _HELD_OUT_EVERY


def read_text(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot read --data {path}: {error.strerror}. Give the path of a text file."
        ) from None
    if len(text) < _FEWEST_BYTES:
        raise ConfigurationError(f"--data {path} has {len(text):,} bytes. Give a file of at least {_FEWEST_BYTES:,}.")
    return text


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Training bytes, and validation windows from every tenth passage."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    passages = data[: len(data) // _PASSAGE * _PASSAGE].view(-1, _PASSAGE)
    held_out = torch.arange(len(passages)) % _HELD_OUT_EVERY == 0
    windows = passages[held_out].view(-1, _WINDOW)
    count = min(len(windows) // GLOBAL_BATCH, _VALIDATION_BATCHES) * GLOBAL_BATCH
    return passages[~held_out].flatten(), windows[:: len(windows) // count][:count].long()


class Windows(Dataset[Tensor]):
    """They overlap in a short text, so that it too has enough of them."""

    def __init__(self, data: Tensor) -> None:
        self._windows = data.unfold(0, _WINDOW, min(max(len(data) // _ENOUGH_WINDOWS, 1), _WINDOW))

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Tensor:
        return self._windows[index].long()
