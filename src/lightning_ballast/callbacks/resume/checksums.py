"""Cheap checksums of indices and batches, by which a resume tells whether it has met the same data."""

import hashlib
import re
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Ids = bytes | np.ndarray
"""Some text of one field, or some of its whole numbers."""

_DIGITS = b"0123456789"
_READ_VALUES, _READ_MEMBERS, _DEPTH = 256, 16, 6
_LARGEST_ID = 2**30
"""Time stamps are larger."""
_TIME = re.compile(r"(\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[.\d]*")
_BASES_OF_ALL = {"builtins", "abc", "typing", "collections"}
_NOT_DATA = {*sys.stdlib_module_names, "lightning", "pytorch_lightning"} - _BASES_OF_ALL


class Field(NamedTuple):
    """Some values of one array, number or text in a batch."""

    values: bytes
    ids: Ids
    """Those that tell samples apart whatever their noise: labels, tokens and text, less the time stamps."""


class Excerpt:
    """Some evenly spread values of each field of a batch. The host does not wait for those that come from a GPU."""

    def __init__(self, batch: Any) -> None:
        self._copies: list[torch.cuda.Event] = []
        self._values = list(self._take(batch, _DEPTH))

    @property
    def has_arrived(self) -> bool:
        return all(copy.query() for copy in self._copies)

    @cached_property
    def fields(self) -> list[Field]:
        for copy in self._copies:
            if not copy.query():
                copy.synchronize()
        return [each if isinstance(each, Field) else _field(each) for each in self._values]

    def checksums(self, *, of_ids_only: bool = False) -> tuple[int, ...]:
        """One for each field, or for each that has ids."""
        return tuple(zlib.crc32(field.values) for field in self.fields if len(field.ids) or not of_ids_only)

    def hashes(self) -> tuple[int, int]:
        """That of the ids, and that of all values. Unlike checksums, they tell a billion samples apart."""
        parts = b"".join(bytes(each.ids) for each in self.fields), b"".join(each.values for each in self.fields)
        ids, whole = (int.from_bytes(hashlib.blake2b(part, digest_size=7).digest(), "little") for part in parts)
        return ids, whole

    def _take(self, value: Any, depth: int) -> Iterator[Field | np.ndarray]:
        if isinstance(value, Tensor):
            with suppress(TypeError, RuntimeError):  # It is sparse, or has no values.
                yield self._of_tensor(value.as_subclass(Tensor).detach())
        elif isinstance(value, np.ndarray):
            values = value.flat[:: value.size // _READ_VALUES | 1]
            yield from self._take(values.tolist(), depth) if values.dtype.hasobject else [values]
        elif isinstance(value, int | float | str | bytes | np.integer | np.floating):
            yield _field(value)
        elif depth:
            for member in _members(value):
                yield from self._take(member, depth - 1)

    def _of_tensor(self, tensor: Tensor) -> np.ndarray:
        stride = tensor.numel() // _READ_VALUES | 1
        tensor = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        if tensor.is_cpu:
            return tensor.numpy().flat[::stride]
        values = tensor.flatten()[::stride].contiguous().to("cpu", non_blocking=tensor.is_cuda)
        if tensor.is_cuda:
            self._copies.append(torch.cuda.current_stream(tensor.device).record_event())
        return values.numpy()


@dataclass(frozen=True)
class Pending:
    """A checksum whose last excerpts are still on their way from a GPU. `int` waits for them."""

    before: int
    excerpts: list[Excerpt]

    def __int__(self) -> int:
        return reduce(_continued, self.excerpts, self.before)


Checksum = int | Pending


def checksum_of_indices(indices: list[Any], checksum: Checksum) -> int:
    """Continues `checksum`. The result does not depend on how the indices are split between calls."""
    with suppress(TypeError, OverflowError):
        return zlib.crc32(array("q", indices), int(checksum))
    return int(checksum_of_batches(indices, checksum)) % 2**32


def checksum_of_batches(batches: Iterable[Any], checksum: Checksum = 0) -> Checksum:
    """Continues `checksum`, whose upper half covers only the ids. A batch may come as its excerpt."""
    excerpts = [batch if isinstance(batch, Excerpt) else Excerpt(batch) for batch in batches]
    if isinstance(checksum, Pending):
        excerpts, checksum = checksum.excerpts + excerpts, checksum.before
    for number, excerpt in enumerate(excerpts):
        if not excerpt.has_arrived:
            return Pending(checksum, excerpts[number:])
        checksum = _continued(checksum, excerpt)
    return checksum


def have_the_same_ids(checksum: Checksum, other: Checksum) -> bool:
    return int(checksum) // 2**32 == int(other) // 2**32


def tell_samples_apart(earlier: Excerpt, later: Excerpt) -> bool:
    """Whether two batches' ids differ in a way in which a counter could not, which is the same in any order."""

    def differ(first: Any, second: Any) -> bool:
        if isinstance(first, bytes) or isinstance(second, bytes):
            return bytes(first).translate(None, _DIGITS) != bytes(second).translate(None, _DIGITS)
        return len(first) != len(second) or bool((second < first).any())

    return any(differ(first.ids, second.ids) for first, second in zip(earlier.fields, later.fields, strict=False))


def changed_fields(saved: Iterable[int], loads: Sequence[Excerpt], others: Sequence[Excerpt]) -> set[int]:
    """The checksums of the fields by which some new loads of a batch show other samples than it had.

    A field tells nothing if it differs between those loads, as unseeded noise and a worker's number do, or if other
    batches have the same, as with the time in seconds.
    """
    steady = set.intersection(*(set(load.checksums()) for load in loads))
    return steady.difference(saved, *(other.checksums() for other in others))


def samples_in(batch: Any) -> Iterator[list[Any]]:
    """What a collated batch holds of each sample. Its first array tells how many there are."""
    columns = list(_columns(batch, _DEPTH))
    size = len(next((each for each in columns if not isinstance(each, list | tuple)), columns[0])) if columns else 0
    return ([each[number] for each in columns if len(each) == size] for number in range(size))


def _columns(value: Any, depth: int) -> Iterator[Any]:
    """The arrays in a batch, and its lists of numbers or text."""
    if isinstance(value, Tensor):
        with suppress(TypeError, RuntimeError):
            if value.layout == torch.strided and not value.is_nested and value.ndim:
                yield value.as_subclass(Tensor)
    elif isinstance(value, np.ndarray):
        yield from [value] * (value.ndim > 0)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float | str | bytes):
        yield value
    elif depth:
        for member in _members(value):
            yield from _columns(member, depth - 1)


def _continued(checksum: int, excerpt: Excerpt) -> int:
    ids, whole = divmod(checksum, 2**32)
    for field in excerpt.fields:
        ids = zlib.crc32(field.ids if isinstance(field.ids, bytes) else field.ids.data, ids)
        whole = zlib.crc32(field.values, whole)
    return ids * 2**32 + whole


def _field(value: Any) -> Field:
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":  # Another processor may compute other last bits.
            return Field((value.astype(np.float32).view(np.uint32) >> 16).tobytes(), b"")
        has_ids = value.dtype.kind in "iu" and value.itemsize >= 4  # Narrower ones are pixels or sound.
        return Field(value.tobytes(), np.minimum(value, _LARGEST_ID) if has_ids else b"")
    if isinstance(value, str):  # Each job may copy the files to a folder of its own.
        text = value[-_READ_VALUES:].rpartition("/")[2]
        timeless = _TIME.sub("", text) if ":" in text else text
        return Field(text.encode(errors="replace"), timeless.encode(errors="replace"))
    if isinstance(value, bytes):
        return Field(some := value[:: len(value) // _READ_VALUES | 1], some)
    if isinstance(value, float | np.floating):
        return Field(f"{value:.3g}".encode(), b"")
    return Field((int(value) % 2**64).to_bytes(8, sys.byteorder), np.array([min(abs(int(value)), _LARGEST_ID)]))


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value[:: len(value) // _READ_MEMBERS or 1]
    if isinstance(value, Mapping):  # To iterate over some, such as a TensorDict, gives their rows.
        return [value[key] for key in sorted(value.keys(), key=str)]
    if not is_data(value):
        return ()
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return _members({name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {}))


def is_data(value: object) -> bool:
    """Whether an object's attributes may be data. Those of classes, threads, locks, files and the Trainer are not."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    is_machinery = isinstance(value, type) or packages[0] == "builtins" or not _NOT_DATA.isdisjoint(packages)
    return not is_machinery or isinstance(value, SimpleNamespace)
