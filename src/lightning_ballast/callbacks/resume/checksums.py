"""Cheap checksums of indices and batches, by which a resume tells whether it has met the same data."""

import re
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Ids = bytes | np.ndarray
"""Some text of one field, or some of its whole numbers."""

_DIGITS = b"0123456789"
_READ_VALUES, _READ_MEMBERS = 256, 16
_LARGEST_ID = 2**30
"""Time stamps are larger."""
_TIME = re.compile(r"(\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[.\d]*")
_BASES_OF_ALL = {"builtins", "abc", "typing", "collections"}
_NOT_DATA = {*sys.stdlib_module_names, "lightning", "pytorch_lightning"} - _BASES_OF_ALL


def checksum_of_indices(indices: list[Any], checksum: int) -> int:
    """Continues `checksum`. The result does not depend on how the indices are split between calls."""
    with suppress(TypeError, OverflowError):
        return zlib.crc32(array("q", indices), checksum)
    return checksum_of_batches(indices, checksum) % 2**32


def checksum_of_batches(batches: Iterable[Any], checksum: int = 0) -> int:
    """Continues `checksum` with some evenly spread values of each batch. Its upper half covers only their ids."""
    ids, whole = divmod(checksum, 2**32)
    for batch in batches:
        for values, its_ids in _fields(batch):
            ids, whole = (
                zlib.crc32(its_ids if isinstance(its_ids, bytes) else its_ids.data, ids),
                zlib.crc32(values, whole),
            )
    return ids * 2**32 + whole


def have_the_same_ids(checksum: int, other: int) -> bool:
    """Ids are what tells samples apart whatever their noise: labels, tokens and text, less the time stamps."""
    return checksum // 2**32 == other // 2**32


def ids_of(batch: Any) -> list[Ids]:
    return [ids for _, ids in _fields(batch)]


def tell_samples_apart(earlier: list[Ids], later: list[Ids]) -> bool:
    """Whether two batches' ids differ in a way in which a counter could not, which is the same in any order."""

    def differ(first: Any, second: Any) -> bool:
        if isinstance(first, bytes) or isinstance(second, bytes):
            return bytes(first).translate(None, _DIGITS) != bytes(second).translate(None, _DIGITS)
        return len(first) != len(second) or bool((second < first).any())

    return any(differ(*pair) for pair in zip(earlier, later, strict=False))


def checksums_of_fields(batch: Any) -> tuple[int, ...]:
    return tuple(zlib.crc32(values) for values, _ in _fields(batch))


def _fields(value: Any, depth: int = 6) -> Iterator[tuple[bytes, Ids]]:
    """For each array, number and text in a batch, some of its values, and the ids among those."""
    if isinstance(value, Tensor):
        try:
            plain = value.as_subclass(Tensor)
            value = (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).detach().numpy()
        except (TypeError, RuntimeError):  # It is sparse, or on a device, for which the host would have to wait.
            return
    if isinstance(value, np.ndarray):
        values = value.flat[:: value.size // _READ_VALUES | 1]
        if values.dtype.kind == "f":  # Another processor may compute other last bits.
            yield (values.astype(np.float32).view(np.uint32) >> 16).tobytes(), b""
        elif values.dtype.kind in "iu" and values.itemsize >= 4:  # Narrower ones are pixels or sound.
            yield values.tobytes(), np.minimum(values, _LARGEST_ID)
        elif not values.dtype.hasobject:
            yield values.tobytes(), b""
        else:
            yield from _fields(values.tolist(), depth)
    elif isinstance(value, int | np.integer):
        yield (int(value) % 2**64).to_bytes(8, sys.byteorder), np.array([min(abs(int(value)), _LARGEST_ID)])
    elif isinstance(value, float | np.floating):
        yield f"{value:.3g}".encode(), b""
    elif isinstance(value, str):  # Each job may copy the files to a folder of its own.
        text = value[-_READ_VALUES:].rpartition("/")[2]
        yield text.encode(errors="replace"), (_TIME.sub("", text) if ":" in text else text).encode(errors="replace")
    elif isinstance(value, bytes):
        yield (some := value[:: len(value) // _READ_VALUES | 1]), some
    elif depth:
        for member in _members(value):
            yield from _fields(member, depth - 1)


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
