"""The one check of whether a tensor has changed. It goes by the bits, as a write through `.data` leaves no mark."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ballast.strategy.shard import Shard, is_plain

_COLUMNS = 511
"""It is odd, so that flipping the top bit of each word changes a row's sum."""
_ROW_BYTES = 8 * _COLUMNS
_SAMPLED_ELEMENTS = 256


class Fingerprint(NamedTuple):
    """A summary of a tensor's kind and bits."""

    kind: tuple[Any, ...]
    bits: Tensor
    """A vector of bytes on the tensor's device. A tensor of under 4 KiB stands here whole, and a larger one's sums."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Fingerprint":
        *sums, rest = _summary(tensor)
        return cls((tensor.shape, tensor.dtype), torch.cat([*(each.view(torch.uint8) for each in sums), rest]))


class Glance(NamedTuple):
    """What a quick look tells of a dense tensor. It misses a write to a few rows that torch has not counted."""

    address: int
    shape: torch.Size
    writes: int
    sample: int | None

    @classmethod
    def at(cls, tensor: Tensor) -> "Glance":
        sample = _sample(tensor)
        return cls(tensor.data_ptr(), tensor.shape, tensor._version, None if sample is None else int(checksum(sample)))


class Fingerprints:
    """The fingerprints of some values at one moment. What is no plain dense tensor has none, and never changes."""

    def __init__(self, read: Callable[[], Mapping[str, Any]], *, on_host: bool = False) -> None:
        """`read` gives the values by name. Fingerprints that outlive a run belong `on_host`."""
        self._read, self._on_host = read, on_host
        self._taken = self._of(read())

    @classmethod
    def sampling(cls, shards: Iterable[Shard]) -> "Fingerprints":
        """Covers a few elements of each shard. That is far cheaper, but may miss a change to a few rows."""
        reads = {shard.name: shard.read for shard in shards}
        return cls(lambda: {name: _sample(read()) for name, read in reads.items()})

    def drop_changed(self) -> set[str]:
        """From now on it follows only the values that are still the same. Returns their names."""
        for name in self.changed():
            del self._taken[name]
        return set(self._taken)

    def changed(self, now: Mapping[str, Any] | None = None) -> list[str]:
        """The names whose values differ `now`, or at a new `read`. It needs no other rank."""
        values = self._read() if now is None else now
        return differing(self._taken, self._of({name: values.get(name) for name in self._taken}))

    def _of(self, values: Mapping[str, Any]) -> dict[str, Fingerprint]:
        found = ((name, Fingerprint.of(value)) for name, value in values.items() if _has_bits(value))
        return {name: each._replace(bits=each.bits.cpu()) if self._on_host else each for name, each in found}


def differing(earlier: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> list[str]:
    """The names of those `earlier` that are missing or different `now`. The host waits once for each device."""
    comparable: dict[torch.device, list[str]] = {}
    for name, before in earlier.items():
        if name in now and now[name].kind == before.kind:
            comparable.setdefault(now[name].bits.device, []).append(name)
    same: set[str] = set()
    for device, names in comparable.items():
        new, old = [now[name].bits for name in names], [earlier[name].bits.to(device) for name in names]
        are_equal = (torch.cat(new) == torch.cat(old)).cpu()
        if are_equal.all():  # Usually none has changed, and this spares a call for each.
            same.update(names)
        else:
            pieces = are_equal.split([len(bits) for bits in new])
            same.update(name for name, piece in zip(names, pieces, strict=True) if piece.all())
    return [name for name in earlier if name not in same]


def checksum(tensor: Tensor) -> Tensor:
    """A fingerprint as one 64-bit integer on the tensor's device, which any one flipped bit changes."""
    *sums, rest = _summary(tensor)
    factors = _odd_factors(tensor.device)
    total = (rest * factors[: len(rest)]).sum()
    if sums:
        # A bit counts in its column and in its row. The row's factor is even, so that the two cannot cancel.
        columns, rows = sums
        row_factors = torch.arange(0, 2 * len(rows), 2, device=tensor.device) * factors[-1]
        total += (columns * factors[:_COLUMNS]).sum() + (rows * row_factors).sum()
    return total


def _summary(tensor: Tensor) -> list[Tensor]:
    """Lays the bits out as a table of 64-bit words, and sums each column and each row, so that a swap of two shows.

    The bytes that fill no row come last.
    """
    flat = tensor.data.resolve_conj().resolve_neg().contiguous().view(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A single element may have any stride.
    if len(raw) < _ROW_BYTES:
        return [raw]
    if raw.storage_offset() % 8:  # Words must be aligned.
        raw = raw.clone()
    rows, rest = raw.tensor_split([len(raw) - len(raw) % _ROW_BYTES])
    table = rows.view(torch.int64).view(-1, _COLUMNS)
    return [table.sum(0), table.sum(1), rest]


def _sample(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not _has_bits(tensor):
        return None
    flat = tensor.data.reshape(-1)
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    return flat[:: (len(flat) // _SAMPLED_ELEMENTS) | 1]


def _has_bits(value: Any) -> bool:
    """Whether its own memory holds its values. A subclass may only wrap other tensors."""
    return is_plain(value) and type(value.data) is Tensor and not value.is_meta


@cache
def _odd_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_ROW_BYTES,), generator=generator, device="cpu") | 1).to(device)
