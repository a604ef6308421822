"""Bytes in, batches out. A step has the same global batch on any engine and any number of ranks."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from lightning_ballast.errors import ConfigurationError

CONTEXT = 32
GLOBAL_BATCH = 24
_WINDOW = CONTEXT + 1
_PASSAGE = 4 * _WINDOW
_HELD_OUT_EVERY = 10
_VALIDATION_BATCHES = 20
_MOST_BYTES = 2**26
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


class TrainingBatches:
    """This rank's share of each step's batch. Lightning saves its position, so a resume skips nothing."""

    def __init__(self, data: Tensor, steps: int, rank: int, num_replicas: int, seed: int = 0) -> None:
        self._windows = data.unfold(0, _WINDOW, 1)
        self._steps, self._share = steps, slice(rank, None, num_replicas)
        self._position, self._first_seed = 0, seed * 1_000_003

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Tensor]:
        while self._position < self._steps:
            generator = torch.Generator().manual_seed(self._first_seed + self._position)
            starts = torch.randint(len(self._windows), (GLOBAL_BATCH,), generator=generator)
            self._position += 1
            yield self._windows[starts[self._share]].long()

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]


def validation_batches(windows: Tensor, rank: int, num_replicas: int) -> list[Tensor]:
    return [batch[rank::num_replicas] for batch in windows.split(GLOBAL_BATCH)]
