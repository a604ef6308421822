"""Copies of large buffers, such as quantized weights and memory banks, at little cost to the device's memory.

The device holds at most one copy of a buffer that changes, however many features need it, and none of one that does
not. The copy of such a buffer waits in host memory, since any forward may be the first to write to it.

A caller may be `trusting`. A buffer is then read only if torch has counted a write to it, or if it has ever been
found with a write that torch had not counted, such as one through `.data`.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ballast.strategy.fingerprints import Fingerprint, differing

_LARGE_BYTES = 2**17
_QUIET_LOOKS = 100
"""A copy goes back to the host once its buffer has been found unchanged this many times in a row."""


def is_large(buffer: Tensor) -> bool:
    """Whether a buffer is cheaper to check for changes in each step than to copy."""
    return type(buffer) is Tensor and not buffer.is_meta and buffer.nbytes >= _LARGE_BYTES


def write_stamp(tensor: Tensor) -> tuple[object, ...]:
    """A value that changes when a tensor is replaced, or torch counts a write to it. It takes no work of the device."""
    return _Identity(tensor), tensor.data_ptr(), tensor.shape, 0 if tensor.is_inference() else tensor._version


def write_(buffer: Tensor, values: Tensor) -> None:
    """Fills a buffer, which may be a cache that an evaluation has built in inference mode."""
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        buffer.data.copy_(values)


class _Identity:
    """It equals another of the same tensor. A new tensor may get both the id and the address of one that has gone."""

    def __init__(self, tensor: Tensor) -> None:
        self._reference = weakref.ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and (own := self._reference()) is not None and own is other._reference()

    __hash__ = None  # type: ignore[assignment]


@dataclass(eq=False)
class BufferCopy:
    """A buffer's values at one moment. They stay the same, though they may move between the device and the host."""

    values: Tensor
    fingerprint: Fingerprint
    stamp: object
    """The buffer's `write_stamp`, when it was last known to hold these values."""
    quiet_looks: int = 0


class LargeBuffers:
    """The latest copy of each large buffer. `copies_of` and `put_back` each make the host wait once for the device."""

    def __init__(self) -> None:
        self._latest: dict[str, BufferCopy] = {}
        self._written_unseen: set[str] = set()

    def copies_of(self, buffers: Mapping[str, Tensor], *, trusting: bool = False) -> dict[str, BufferCopy]:
        """Returns a copy of each as it is now. Let go of your earlier ones first, or they must be moved to the host."""
        now = {
            name: _fingerprint(each) for name, each in buffers.items() if not (trusting and self._trusts(name, each))
        }
        changed = set(differing({name: self._latest[name].fingerprint for name in now if name in self._latest}, now))
        for name, buffer in buffers.items():
            if name in changed or name not in self._latest:
                self._renew(name, buffer, now[name])
            else:
                self._note_unchanged(self._latest[name], buffer)
        return {name: self._latest[name] for name in buffers}

    def put_back(
        self, buffers: Mapping[str, Tensor], copies: Mapping[str, BufferCopy], *, trusted: bool = False
    ) -> list[str]:
        """Writes the copies, which may have been `trusted`, to the buffers that differ from them. Returns those."""
        written = []
        now = {name: _fingerprint(buffer) for name, buffer in buffers.items()}
        for name in differing({name: copies[name].fingerprint for name in buffers}, now):
            buffer, copy = buffers[name], copies[name]
            if trusted and name not in self._written_unseen and copy.stamp == write_stamp(buffer):
                # The write may be much older than the copy's moment, so only what it has spoiled is undone.
                self._written_unseen.add(name)
                write_(buffer, torch.where(buffer.isfinite(), buffer, copy.values.to(buffer.device)))
                continue
            if copy is self._latest.get(name):  # It may be needed again in the next step.
                copy.values, copy.quiet_looks = copy.values.to(buffer.device), 0
            elif name in self._latest:
                self._latest[name].stamp = None
            write_(buffer, copy.values)
            written.append(name)
        return written

    def clear(self) -> None:
        self._latest.clear()

    def _trusts(self, name: str, buffer: Tensor) -> bool:
        copy = self._latest.get(name)
        return copy is not None and name not in self._written_unseen and copy.stamp == write_stamp(buffer)

    def _renew(self, name: str, buffer: Tensor, fingerprint: Fingerprint) -> None:
        has_changed, stamp = name in self._latest, write_stamp(buffer)
        if has_changed and self._latest[name].stamp == stamp:
            self._written_unseen.add(name)
        if has_changed and (still_held := weakref.ref(self._latest.pop(name))()) is not None:
            still_held.values = still_held.values.cpu()
        values = buffer.detach().to(buffer.device if has_changed else "cpu", copy=True)
        self._latest[name] = BufferCopy(values, fingerprint, stamp)

    def _note_unchanged(self, copy: BufferCopy, buffer: Tensor) -> None:
        copy.quiet_looks, copy.stamp = copy.quiet_looks + 1, write_stamp(buffer)
        if copy.quiet_looks == _QUIET_LOOKS:
            copy.values = copy.values.cpu()


def _fingerprint(buffer: Tensor) -> Fingerprint:
    """The fingerprint of a buffer in the order of its memory, which takes no copy."""
    in_memory_order = buffer if buffer.is_contiguous() else buffer.permute(buffer.dim_order())
    return Fingerprint(
        (buffer.shape, buffer.dtype, buffer.device, buffer.stride()), Fingerprint.of(in_memory_order).bits
    )
