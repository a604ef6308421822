"""A checksum for the index of a sharded folder, to which torch gives none."""

import zlib

from lightning_ballast.files import writing
from lightning_ballast.locations import Location, exists

_CHECKSUM = b"\nballast-crc32="


def add_checksum(index: Location) -> None:
    """Appends it to the index. pickle ignores what follows its end."""
    if exists(index) and _CHECKSUM not in (data := index.read_bytes()):
        with writing(index) as file:
            file.write_bytes(data + _CHECKSUM + b"%08x" % zlib.crc32(data))


def checked_index(data: bytes) -> bytes:
    """Returns the bytes of a sharded folder's index, unless they differ from the checksum at their end."""
    index, has_one, checksum = data.rpartition(_CHECKSUM)
    if has_one and checksum != b"%08x" % zlib.crc32(index):
        raise EOFError("it is damaged, as the checksum of '.metadata' shows")
    return data
