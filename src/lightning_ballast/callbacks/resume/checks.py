"""The two tools with which a resume is checked: a cheap checksum of a batch, and a way to take back a failed trial."""

import sys
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_ballast.core.generators import GENERATORS, set_state_of, state_of

_READ_VALUES, _READ_MEMBERS = 256, 16
_LARGEST_ORDER = 2**24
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
        fields = value if isinstance(value, Mapping) else _attributes(value)
        members = [fields[key] for key in sorted(fields, key=str)]
    for member in members if depth else ():
        checksum = _add(member, checksum, depth - 1)
    return checksum


def _attributes(value: object) -> dict[str, Any]:
    """Those of an object that may be data. Classes, threads, locks, files and the Trainer are none."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    is_data = not isinstance(value, type) and packages[0] != "builtins" and _NOT_DATA.isdisjoint(packages)
    return getattr(value, "__dict__", {}) if is_data or isinstance(value, SimpleNamespace) else {}


class Undo:
    """Notes what some objects hold, so that a call puts it back in place: attributes, containers and generators.

    It cannot rewind a running iterator or the world outside, so whatever follows is checked too.
    """

    def __init__(self, owners: Iterable[object], *, leaving: object = None) -> None:
        self._steps: list[Callable[[], None]] = []
        self._numbers: list[tuple[dict[str, Any], str, int]] = []
        seen, level = {id(leaving)}, list(owners)
        for _ in range(10):
            new = {id(each): each for each in level if id(each) not in seen}
            seen.update(new)
            level = [member for each in new.values() for member in self._note(each)]

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def sees_a_count_change(self) -> bool:
        """Whether an attribute that was a whole number has gone up by one."""
        return any(type(now := owner.get(name)) is int and now == was + 1 for owner, name, was in self._numbers)

    def _note(self, value: Any) -> Iterable[Any]:
        """Returns the members that may hold more."""
        if isinstance(value, GENERATORS):
            self._steps.append(partial(set_state_of, value, state_of(value)))
        elif type(value) in (np.ndarray, Tensor):
            with suppress(TypeError, RuntimeError):
                order = np.asarray(value)
                if (
                    order.ndim == 1
                    and order.dtype.kind == "i"
                    and order.size <= _LARGEST_ORDER
                    and order.flags.writeable
                ):
                    self._steps.append(partial(np.copyto, order, order.copy()))
        elif isinstance(value, list | dict | set | deque) and len(value) <= _LARGEST_ORDER:
            kept = dict(value) if isinstance(value, dict) else list(value)
            self._steps.append(partial(_refill, value, kept))
            members = list(kept.values()) if isinstance(kept, dict) else kept
            # A long container is the data itself, unless it holds buckets that are shuffled in place.
            return members if len(members) <= 100 or type(members[0]) is list else ()
        elif isinstance(value, tuple):
            return value[:100]
        elif not type(value).__name__.endswith("DataLoaderIter") and (attributes := _attributes(value)):
            self._numbers += [(attributes, name, each) for name, each in attributes.items() if type(each) is int]
            return [attributes]
        return ()


def _refill(container: Any, kept: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - kept.keys():
            del container[key]
        for key, value in kept.items():
            container[key] = value
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(kept)
