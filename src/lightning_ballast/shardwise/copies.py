"""Copies many tensors at once, and keeps such copies to undo what is written meanwhile."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.strategy.large_buffers import BufferCopy, LargeBuffers, is_large
from lightning_ballast.strategy.shard import is_plain


class Copies:
    """Copies of some tensors by name.

    They wait in host memory, unless `large_buffers` is given, as it is for copies that each step needs. A small
    tensor's copy then lies beside it, and a large one's is the one that all features share.
    """

    def __init__(self, tensors: Mapping[str, Tensor], large_buffers: LargeBuffers | None = None) -> None:
        self._store = large_buffers or LargeBuffers()
        self._large_names = [name for name, each in tensors.items() if large_buffers and is_large(each)]
        self._large: dict[str, BufferCopy] = self._store.copies_of({name: tensors[name] for name in self._large_names})
        self._own = {
            name: tensor.detach().to(tensor.device if large_buffers else "cpu", copy=True)
            for name, tensor in tensors.items()
            if name not in self._large
        }
        self._copier: Copier | None = None

    @property
    def values(self) -> dict[str, Tensor]:
        return self._own | {name: copy.values for name, copy in self._large.items()}

    def renew(self, tensors: Mapping[str, Tensor]) -> None:
        """Copies tensors of the same names and kinds again, into the same memory."""
        if sources := [tensors[name] for name in self._own]:
            self._copier = self._copier or Copier(list(self._own.values()), sources)
            with torch.no_grad():
                self._copier.copy_(sources)
        if self._large_names:
            self.release_large()
            self._large = self._store.copies_of({name: tensors[name] for name in self._large_names})

    def release_large(self) -> None:
        """Lets go of the large buffers' copies. An outdated one that is still held has to be moved to the host."""
        self._large = {}

    def put_back(self, tensors: Mapping[str, Tensor | None]) -> None:
        """Writes to those that have a copy. One that has gone or changed its shape, as a cache does, stays as it is."""
        large = {}
        for name, copy in self.values.items():
            if (live := tensors.get(name)) is None or not is_plain(live) or live.shape != copy.shape:
                continue
            if name in self._large:
                large[name] = live
            else:
                live.data.copy_(copy)
        if large:
            self._store.put_back(large, self._large)

    def drop(self, names: Collection[str]) -> None:
        """Frees some copies that wait in host memory."""
        self._own = {name: copy for name, copy in self._own.items() if name not in names}


class Copier:
    """Copies into the same targets again and again, from sources of the same kinds, in a few kernels.

    It sorts them once. On CUDA, a `torch._foreach_*` call silently falls back to one kernel for each tensor, unless all
    have one device and dtype, and those that are paired have the same strides.
    """

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        kinds: dict[tuple[Any, ...], list[int]] = {}
        for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
            kind = target.device, target.dtype, source.device, source.dtype, target.stride() == source.stride()
            kinds.setdefault(kind, []).append(index)
        self._alike = [([targets[index] for index in indices], indices) for indices in kinds.values()]

    def copy_(self, sources: Sequence[Tensor]) -> None:
        for targets, indices in self._alike:
            torch._foreach_copy_(targets, [sources[index] for index in indices])
