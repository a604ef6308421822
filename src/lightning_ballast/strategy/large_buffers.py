"""Copies of large buffers, such as quantized weights and memory banks, at little cost to the device's memory.

The device holds at most one copy of a buffer that changes, however many features need it, and none of one that does
not. The copy of such a buffer waits in host memory, since any forward may be the first to write to it.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

import torch
from torch import Tensor

_LARGE_BYTES = 2**17
_QUIET_LOOKS = 100
"""A copy goes back to the host once its buffer has been found unchanged this many times in a row."""
_COLUMNS = 511
"""It is odd, so that flipping the top bit of each word changes a row's sum."""
_KIND = attrgetter("shape", "dtype", "device")


def is_large(buffer: Tensor) -> bool:
    """A smaller one is cheaper to copy in each step than to check for changes."""
    return type(buffer) is Tensor and not buffer.is_meta and buffer.nbytes >= _LARGE_BYTES


@dataclass(eq=False)
class BufferCopy:
    """A buffer's values at one moment. They stay the same, though they may move between the device and the host."""

    values: Tensor
    fingerprint: Tensor
    kind: tuple[object, ...]
    quiet_looks: int = 0


class LargeBuffers:
    """`copies_of` and `put_back` make the host wait for the device once, unless they are given nothing."""

    def __init__(self) -> None:
        self._latest: dict[str, BufferCopy] = {}

    def copies_of(self, buffers: Mapping[str, Tensor]) -> dict[str, BufferCopy]:
        """Let go of your earlier copies first. One that is outdated and still held must be moved to the host."""
        changed = _changed(buffers, self._latest)
        for name, buffer in buffers.items():
            if name in changed:
                self._renew(name, buffer, changed[name])
            else:
                self._note_unchanged(self._latest[name])
        return {name: self._latest[name] for name in buffers}

    def put_back(self, buffers: Mapping[str, Tensor], copies: Mapping[str, BufferCopy]) -> None:
        """It writes only to those that differ from their copies."""
        for name in _changed(buffers, copies):
            buffer, copy = buffers[name], copies[name]
            if copy is self._latest.get(name):  # It may be needed again in the next step.
                copy.values, copy.quiet_looks = copy.values.to(buffer.device), 0
            buffer.data.copy_(copy.values)

    def clear(self) -> None:
        self._latest.clear()

    def _renew(self, name: str, buffer: Tensor, fingerprint: Tensor) -> None:
        has_changed = name in self._latest
        if has_changed and (still_held := weakref.ref(self._latest.pop(name))()) is not None:
            still_held.values = still_held.values.cpu()
        values = buffer.detach().to(buffer.device if has_changed else "cpu", copy=True)
        self._latest[name] = BufferCopy(values, fingerprint, _kind_of(buffer))

    def _note_unchanged(self, copy: BufferCopy) -> None:
        copy.quiet_looks += 1
        if copy.quiet_looks == _QUIET_LOOKS:
            copy.values = copy.values.cpu()


def _changed(buffers: Mapping[str, Tensor], copies: Mapping[str, BufferCopy]) -> dict[str, Tensor]:
    """The fingerprint of each buffer that has no copy, or differs from it."""
    pieces = {name: _sums_of(buffer) for name, buffer in buffers.items()}
    comparable: dict[torch.device, list[str]] = {}
    for name, buffer in buffers.items():
        if name in copies and copies[name].kind == _kind_of(buffer):
            comparable.setdefault(buffer.device, []).append(name)
    for names in comparable.values():
        earlier = [copies[name].fingerprint for name in names]
        are_equal = (torch.cat([piece for name in names for piece in pieces[name]]) == torch.cat(earlier)).cpu()
        if are_equal.all():  # Usually none has changed, and this spares a call for each.
            unchanged = names
        else:
            unchanged = list(compress(names, map(Tensor.all, are_equal.split(list(map(Tensor.numel, earlier))))))
        for name in unchanged:
            del pieces[name]
    return {name: torch.cat(sums) for name, sums in pieces.items()}


def _kind_of(buffer: Tensor) -> tuple[object, ...]:
    return *_KIND(buffer), buffer.stride()


def _sums_of(buffer: Tensor) -> list[Tensor]:
    """Lays the bits out as a table of 64-bit words, and sums each row and each column, so a swap of two shows too.

    A version counter would miss a write through `.data`, and many a kernel's.
    """
    in_memory_order = buffer if buffer.is_contiguous() else buffer.permute(buffer.dim_order())
    raw = in_memory_order.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:  # Words must be aligned.
        raw = raw.clone()
    in_rows = raw.numel() - raw.numel() % (8 * _COLUMNS)
    rows, rest = raw.tensor_split([in_rows])
    table = rows.view(torch.int64).view(-1, _COLUMNS)
    return [table.sum(0), table.sum(1), rest.long()]
