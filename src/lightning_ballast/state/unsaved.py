"""Buffers with `persistent=False`. Most are constants or caches, but some are state, such as the counts of experts."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.strategy.fingerprints import Fingerprint, differing
from lightning_ballast.strategy.large_buffers import BufferCopy, LargeBuffers, write_
from lightning_ballast.strategy.shard import TensorSpec, is_plain, local_values

TINY_BYTES = 2**12
"""A smaller buffer is copied in each step, with all others in one kernel, so no way of writing to it goes unseen."""
_LONGEST_TRUST = 64
"""A larger one is read at least once in this many steps, since torch does not count a write through `.data`."""
NO_PART_OF_A_BUFFER = {*vars(nn.Module()), "_current_fx_name", "_trainer"}
"""A module's other attributes may say something about its buffers, such as the length of a cache."""
_PLAIN = (int, float, str, tuple, type(None), torch.dtype, torch.device)

Tables = Sequence[tuple[Any, nn.Module, str]]
"""Each module's buffers, the module, and the prefix of its keys."""


class UnsavedCopy:
    """These buffers at one moment. Of a large one, it holds the copy that all features share."""

    def __init__(self, store: LargeBuffers) -> None:
        self._store = store
        self._objects: dict[str, Callable[[], Any]] = {}
        """Each gives the buffer itself. A tensor whose values are copied is not kept alive."""
        self._sources: dict[str, str] = {}
        """For each buffer that is copied, the name of its copy. Many layers may hold one table."""
        self._tiny, self._large = Copies({}), dict[str, BufferCopy]()
        self._specs: dict[str, TensorSpec] = {}
        self._kinds: list[Any] = []
        self._tiny_names: list[str] = []
        self._large_names: list[str] = []
        self._is_exact, self._takes = False, 0

    def values(self) -> dict[str, Tensor | None]:
        """The copies, and None for a buffer that was None."""
        copies = self._tiny.values | {name: copy.values for name, copy in self._large.items()}
        empty = {name: None for name, get in self._objects.items() if name not in self._sources and get() is None}
        return empty | {name: copies[source] for name, source in self._sources.items()}

    def take(self, buffers: Mapping[str, Any], *, exact: bool) -> None:
        """Copies them anew. It reads an unwritten large one only if it is to be `exact`, and now and then."""
        self.release_large()
        if not buffers and not self._objects:
            return
        self._takes += 1
        self._is_exact = exact or self._takes.bit_count() == 1 or self._takes % _LONGEST_TRUST == 0
        kinds = [
            name if each is None or each.is_nested else (name, each.shape, each.dtype, each.device)
            for name, each in buffers.items()
        ]
        if kinds != self._kinds or any(get() is not buffers[name] for name, get in self._objects.items()):
            self._kinds = kinds
            self._sort(buffers)
        self._tiny.renew({name: local_values(buffers[name]) for name in self._tiny_names})
        if large := {name: local_values(buffers[name]) for name in self._large_names}:
            self._large = self._store.copies_of(large, trusting=not self._is_exact)

    def release_large(self) -> None:
        self._large = {}

    def put_back(self, tables: Tables, present: Mapping[str, Any]) -> set[str]:
        """Returns the prefixes of the modules whose plain attributes must go back too.

        The former object comes back, since the new one may be another name for something that must not change.
        """
        earlier = {name: self._objects[name]() for name in self._specs}
        copies, replaced = self.values(), set()
        for name, spec in self._specs.items():
            if earlier[name] is None or not spec.fits(local_values(earlier[name])):
                earlier[name] = copies[name].to(spec.device, copy=True)  # type: ignore[union-attr]
        wanted = {name: get() for name, get in self._objects.items()}
        wanted |= {name: earlier[source] for name, source in self._sources.items()}
        modules = {prefix: part for _, part, prefix in tables}  # A wrapper has the name of what it wraps.
        for name in wanted.keys() | present.keys():
            prefix, key = prefix_and_key(name)
            if prefix in modules and wanted.get(name, ...) is not present.get(name, ...):
                replaced.add(name)
                if name in wanted:
                    set_unsaved(modules[prefix], key, wanted[name])
                else:
                    delattr(modules[prefix], key)
        lives = {name: local_values(each) for name, each in earlier.items()}
        tiny = self._tiny.values
        written = differing(fingerprints_of(tiny), fingerprints_of({name: lives[name] for name in tiny}))
        for name in written:
            write_(lives[name], tiny[name])
        large = {name: lives[name] for name in self._large}
        written += self._store.put_back(large, self._large, trusted=not self._is_exact)
        return describing(written, replaced)

    def _sort(self, buffers: Mapping[str, Any]) -> None:
        self._objects, self._sources = {}, {}
        first_names: dict[int, str] = {}
        for name, buffer in buffers.items():
            if can_be_copied(buffer):
                self._objects[name], self._sources[name] = weakref.ref(buffer), first_names.setdefault(id(buffer), name)
            else:
                self._objects[name] = _giving(buffer)
        values = {name: local_values(buffers[name]) for name in first_names.values()}
        if (specs := {name: TensorSpec.of(each) for name, each in values.items()}) != self._specs:
            self._tiny_names = [name for name, each in values.items() if each.nbytes < TINY_BYTES]
            self._large_names = [name for name, each in values.items() if each.nbytes >= TINY_BYTES]
            self._specs, self._tiny = specs, Copies({name: values[name] for name in self._tiny_names}, self._store)


def describing(written: Iterable[str], replaced: Iterable[str]) -> set[str]:
    """The prefixes of the modules whose plain attributes may describe these buffers, as a cache's length does.

    Those of the root mostly describe the run, so a write in place does not involve them.
    """
    return {prefix_and_key(name)[0] for name in written} - {""} | {prefix_and_key(name)[0] for name in replaced}


def unsaved_buffers(tables: Tables) -> dict[str, Any]:
    return {
        prefix + key: table[key]
        for table, part, prefix in tables
        if table
        for key in part._non_persistent_buffers_set
        if key in table
    }


def tables_of(module: nn.Module) -> Tables:
    """Each module once, under its first name. The ids stand in for a metric's hash, which reads all its states."""
    tables: dict[int, tuple[Any, nn.Module, str]] = {}
    for path, part in names.named_modules(module):
        tables.setdefault(id(part), (part._buffers, part, f"{path}." if path else ""))
    return list(tables.values())


def is_plain_value(value: Any) -> bool:
    """Whether an attribute can describe a cache. A length that was computed from a batch is a scalar tensor."""
    return isinstance(value, _PLAIN) or (type(value) is Tensor and value.ndim == 0 and not value.requires_grad)


def can_be_copied(buffer: Any) -> bool:
    """Any other, such as a sparse one, counts as a constant for as long as it is not replaced."""
    values = local_values(buffer)
    return type(values) is Tensor and not (values.is_meta or values.is_nested) and is_plain(values)


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def fingerprints_of(tensors: Mapping[str, Tensor]) -> dict[str, Fingerprint]:
    """It reads a tensor that has several names once."""
    taken = {key: Fingerprint.of(each) for key, each in {id(each): each for each in tensors.values()}.items()}
    return {name: taken[id(each)] for name, each in tensors.items()}


def prefix_and_key(name: str) -> tuple[str, str]:
    path, dot, key = name.rpartition(".")
    return path + dot, key


def set_unsaved(module: nn.Module, key: str, value: Tensor | None) -> None:
    module._buffers[key] = value
    module._non_persistent_buffers_set.add(key)
