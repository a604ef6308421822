"""Cheap checksums of indices and batches, by which a resume tells whether it has met the same data."""

import sys
import zlib
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_READ_VALUES, _READ_MEMBERS = 256, 16
_BASES_OF_ALL = {"builtins", "abc", "typing", "collections"}
_NOT_DATA = {*sys.stdlib_module_names, "lightning", "pytorch_lightning"} - _BASES_OF_ALL


def checksum_of_indices(indices: list[Any], checksum: int) -> int:
    """Continues `checksum`. The result does not depend on how the indices are split between calls."""
    with suppress(TypeError, OverflowError):
        return zlib.crc32(array("q", indices), checksum)
    return checksum_of_batches(indices, checksum)


def checksum_of_batches(batches: Iterable[Any], checksum: int = 0) -> int:
    """Continues `checksum` with some evenly spread values of each batch."""
    for batch in batches:
        checksum = _add(batch, checksum, depth=6)
    return checksum


def _add(value: Any, checksum: int, depth: int) -> int:
    if isinstance(value, Tensor):
        try:
            plain = value.as_subclass(Tensor)
            value = (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).detach().numpy()
        except (TypeError, RuntimeError):  # It is sparse, or on a device, for which the host would have to wait.
            return checksum
    if isinstance(value, np.ndarray):
        values = value.flat[:: value.size // _READ_VALUES | 1]
        if values.dtype.kind == "f":  # Another processor may compute other last bits.
            values = values.astype(np.float32).view(np.uint32) >> 16
        if not values.dtype.hasobject:
            return zlib.crc32(values.tobytes(), checksum)
        value = values.tolist()
    if isinstance(value, int | np.integer):
        return zlib.crc32((int(value) % 2**64).to_bytes(8, sys.byteorder), checksum)
    if isinstance(value, float | np.floating):
        return zlib.crc32(f"{value:.3g}".encode(), checksum)
    if isinstance(value, str):  # Each job may copy the files to a folder of its own.
        return zlib.crc32(value[-_READ_VALUES:].rpartition("/")[2].encode(errors="replace"), checksum)
    if isinstance(value, bytes):
        return zlib.crc32(value[:: len(value) // _READ_VALUES | 1], checksum)
    if isinstance(value, list | tuple):
        members = value[:: len(value) // _READ_MEMBERS or 1]
    else:
        fields = value if isinstance(value, Mapping) else attributes_of(value)
        members = [fields[key] for key in sorted(fields, key=str)]
    for member in members if depth else ():
        checksum = _add(member, checksum, depth - 1)
    return checksum


def attributes_of(value: object) -> dict[str, Any]:
    """Those of an object that may be data. Classes, threads, locks, files and the Trainer are none."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    is_data = not isinstance(value, type) and packages[0] != "builtins" and _NOT_DATA.isdisjoint(packages)
    return getattr(value, "__dict__", {}) if is_data or isinstance(value, SimpleNamespace) else {}
