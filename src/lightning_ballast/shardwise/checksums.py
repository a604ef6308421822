"""An exact checksum of a tensor's bits, made on its own device."""

from functools import cache

import torch
from torch import Tensor

from lightning_ballast.strategy.blanks import is_plain

_WORDS = {1: torch.uint8, 2: torch.int16}
_COLUMNS = 1024
_CHUNK = 2**22
"""Summing in 64 bits may copy its input, so this many words are taken at a time."""


def checksum(tensor: Tensor) -> Tensor:
    """A 64-bit integer that any one flipped bit changes. It does not depend on the order of the additions.

    The words are summed in columns, and each column has an odd factor of its own, so that changes seldom cancel.
    """
    flat = tensor.detach().resolve_conj().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    words, factors = flat.view(_WORDS.get(flat.itemsize, torch.int32)), _factors(flat.device)
    in_rows = len(words) - len(words) % _COLUMNS
    total = (words[in_rows:] * factors[: len(words) - in_rows]).sum()
    for chunk in words[:in_rows].split(_CHUNK) if in_rows else ():
        total += (chunk.view(-1, _COLUMNS).sum(0, dtype=torch.int64) * factors).sum()
    return total


def fingerprint(value: object) -> tuple[object, ...] | None:
    """It tells whether a tensor has changed, on whichever device. What is no plain dense tensor gives None."""
    if not isinstance(value, Tensor) or type(value.data) is not Tensor or value.is_meta or not is_plain(value):
        return None
    return value.dtype, value.shape, int(checksum(value.data.contiguous()))


@cache
def _factors(device: torch.device) -> Tensor:
    return (torch.randint(2**62, (_COLUMNS,), generator=torch.Generator().manual_seed(0), device="cpu") | 1).to(device)
