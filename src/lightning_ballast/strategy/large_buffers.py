"""Copies of large buffers, such as quantized weights and memory banks, at little cost to the device's memory.

The device holds at most one copy of a buffer that changes, however many features need it, and none of one that does
not. The copy of such a buffer waits in host memory, since any forward may be the first to write to it.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_ballast.strategy.fingerprints import Fingerprint, differing

_LARGE_BYTES = 2**17
_QUIET_LOOKS = 100
"""A copy goes back to the host once its buffer has been found unchanged this many times in a row."""


def is_large(buffer: Tensor) -> bool:
    """Whether a buffer is cheaper to check for changes in each step than to copy."""
    return type(buffer) is Tensor and not buffer.is_meta and buffer.nbytes >= _LARGE_BYTES


@dataclass(eq=False)
class BufferCopy:
    """A buffer's values at one moment. They stay the same, though they may move between the device and the host."""

    values: Tensor
    fingerprint: Fingerprint
    quiet_looks: int = 0


class LargeBuffers:
    """The latest copy of each large buffer. `copies_of` and `put_back` each make the host wait once for the device."""

    def __init__(self) -> None:
        self._latest: dict[str, BufferCopy] = {}

    def copies_of(self, buffers: Mapping[str, Tensor]) -> dict[str, BufferCopy]:
        """Returns a copy of each as it is now. Let go of your earlier ones first, or they must be moved to the host."""
        now = {name: _fingerprint(buffer) for name, buffer in buffers.items()}
        changed = set(differing({name: self._latest[name].fingerprint for name in now if name in self._latest}, now))
        for name, buffer in buffers.items():
            if name in changed or name not in self._latest:
                self._renew(name, buffer, now[name])
            else:
                self._note_unchanged(self._latest[name])
        return {name: self._latest[name] for name in buffers}

    def put_back(self, buffers: Mapping[str, Tensor], copies: Mapping[str, BufferCopy]) -> None:
        """Writes the copies back, but only to the buffers that differ from them."""
        now = {name: _fingerprint(buffer) for name, buffer in buffers.items()}
        for name in differing({name: copies[name].fingerprint for name in buffers}, now):
            buffer, copy = buffers[name], copies[name]
            if copy is self._latest.get(name):  # It may be needed again in the next step.
                copy.values, copy.quiet_looks = copy.values.to(buffer.device), 0
            buffer.data.copy_(copy.values)

    def clear(self) -> None:
        self._latest.clear()

    def _renew(self, name: str, buffer: Tensor, fingerprint: Fingerprint) -> None:
        has_changed = name in self._latest
        if has_changed and (still_held := weakref.ref(self._latest.pop(name))()) is not None:
            still_held.values = still_held.values.cpu()
        values = buffer.detach().to(buffer.device if has_changed else "cpu", copy=True)
        self._latest[name] = BufferCopy(values, fingerprint)

    def _note_unchanged(self, copy: BufferCopy) -> None:
        copy.quiet_looks += 1
        if copy.quiet_looks == _QUIET_LOOKS:
            copy.values = copy.values.cpu()


def _fingerprint(buffer: Tensor) -> Fingerprint:
    """The fingerprint of a buffer in the order of its memory, which takes no copy."""
    in_memory_order = buffer if buffer.is_contiguous() else buffer.permute(buffer.dim_order())
    return Fingerprint(
        (buffer.shape, buffer.dtype, buffer.device, buffer.stride()), Fingerprint.of(in_memory_order).bits
    )
