"""The zip archive that `torch.save` writes. Each of its records has a CRC-32, which `torch.load` does not check."""

import mmap
import os
import struct
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Location

ZIP_START = b"PK\x03\x04"
_BAD_TABLE = "it is damaged, as its table of contents shows"
_ENCRYPTED_OR_PATCHED, _FOLDER = 0x2061, 0x10
"""Bits of a record's flags, and of its attributes. For a folder, torch reads nothing and keeps what the memory held."""
_CHUNK = 8 << 20
_ALIGNMENT = 64
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
"""Python names this flag of Linux only from 3.13 on."""


class DamageError(Exception):
    """Bytes differ from those that were saved."""


def open_archive(file: BinaryIO) -> zipfile.ZipFile | None:
    """Opens the archive, or returns None if the file is of another kind.

    Raises:
        EOFError: It is cut short.
        DamageError: Its table of contents cannot be right.
    """
    start = file.read(len(ZIP_START))
    # After a crash, a file system may show zeros where the data never arrived.
    if start != ZIP_START and (ZIP_START.startswith(start) or not any(start)):
        raise EOFError("it is cut short")
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, StorageError):  # zipfile takes any failed read for a bad file.
            raise error.__context__ from None
        if start != ZIP_START:
            return None
        raise EOFError("it is cut short") from None
    except (NotImplementedError, ValueError, OverflowError):
        raise DamageError(_BAD_TABLE) from None
    records, size = archive.infolist(), file.seek(0, os.SEEK_END)
    if start != ZIP_START or not _are_possible(records, size):
        raise DamageError(_BAD_TABLE)
    if all(record.header_offset for record in records):  # zipfile has found an archive that lay in one of the records.
        raise EOFError("it is cut short")
    if not any(record.CRC for record in records):  # `torch.serialization.set_crc32_options` has turned checksums off.
        for record in records:
            del record.CRC
    return archive


def check_archive(file: BinaryIO, share: slice = slice(None)) -> None:
    """Reads the records, or a share of them, and compares their checksums. A file of another kind has none."""
    if (archive := open_archive(file)) is None:
        return
    for record in archive.infolist()[share]:
        deque(_chunks(archive, record), maxlen=0)
    if not share.start:
        file.seek(0)
        try:  # torch's own reader looks at fields that zipfile passes over.
            torch._C.PyTorchFileReader(file).get_all_records()
        except (RuntimeError, UnicodeDecodeError):
            raise DamageError(_BAD_TABLE) from None


class Archive:
    """Hands out storages before their values are read. Pass a tensor to `fetch` before you use it.

    A file on this machine is mapped if it can be. Any other gets a sparse temporary file, for what has been fetched.
    """

    def __init__(self, archive: zipfile.ZipFile, source: Location | None) -> None:
        """`source` is None for an archive in memory."""
        self._archive = archive
        self._records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        self._unfetched: dict[int, tuple[zipfile.ZipInfo, Tensor]] = {}
        """By the address of the storage."""
        self._owners: dict[int, zipfile.ZipInfo] = {}
        """The record that starts at each offset."""
        self.has_checksums = all(hasattr(record, "CRC") for record in archive.infolist())
        is_compressed = any(each.compress_type for each in archive.infolist())
        mapped = _mapped(source) if isinstance(source, Path) and not is_compressed else None
        self.is_mapped, self._used = mapped is not None, 0
        size = sum(record.file_size + _ALIGNMENT for record in archive.infolist())
        if mapped is not None:
            self._bytes = mapped
        elif source is None:
            self._bytes = torch.empty(size, dtype=torch.uint8)
        else:
            self._spool = tempfile.TemporaryFile(prefix="ballast-")  # noqa: SIM115
            self._spool.truncate(size)
            self._bytes = torch.frombuffer(mmap.mmap(self._spool.fileno(), size), dtype=torch.uint8)
        self._is_in_memory = source is None

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def read(self, name: str) -> bytes:
        return b"".join(_chunks(self._archive, self._record(name)))

    def storage(self, name: str) -> torch.UntypedStorage:
        record = self._record(name)
        if self.is_mapped:
            start = self._start_of(record)
        else:
            start, self._used = self._used, self._used + -(-record.file_size // _ALIGNMENT) * _ALIGNMENT
        storage = self._bytes.untyped_storage()[start : start + record.file_size]
        if record.file_size:
            if self._owners.setdefault(start, record) is not record:  # Only one of the two would be checked.
                raise _mismatch(record)
            self._unfetched[storage.data_ptr()] = record, self._bytes[start : start + record.file_size]
        return storage

    def fetch(self, value: Any) -> None:
        """Makes the values of all tensors in `value` present, and checks them. Each is read once."""
        for address in _addresses_in(value):
            if address in self._unfetched:
                self._fetch(*self._unfetched[address])
                del self._unfetched[address]

    def _record(self, name: str) -> zipfile.ZipInfo:
        if name not in self._records:
            raise DamageError(f"it is damaged or no checkpoint, since it lacks the record {name!r}")
        return self._records[name]

    def _fetch(self, record: zipfile.ZipInfo, values: Tensor) -> None:
        if self.is_mapped:
            if self.has_checksums and zlib.crc32(values.numpy().data) != record.CRC:
                raise _mismatch(record)
        elif self._is_in_memory:
            values.numpy().data[:] = b"".join(_chunks(self._archive, record))
        else:  # A write to the mapping would end the process when the disk is full.
            self._spool.seek(int(values.storage_offset()))
            self._spool.writelines(_chunks(self._archive, record))
            self._spool.flush()

    def _start_of(self, record: zipfile.ZipInfo) -> int:
        """Where a record's data starts. Its header has 30 bytes, and ends in the lengths of two fields that follow."""
        end = record.header_offset + 30
        header = self._bytes[record.header_offset : end].numpy().tobytes()
        start = end + sum(struct.unpack("<HH", header[-4:]))
        if not header.startswith(ZIP_START) or start + record.file_size > len(self._bytes):
            raise _mismatch(record)
        return start


def _are_possible(records: list[zipfile.ZipInfo], size: int) -> bool:
    """Whether the table of contents, which has no checksum, describes records that a file of this size can hold."""
    files = [record for record in records if not record.filename.endswith("/")]
    names = {record.filename.partition("/")[2] for record in files}
    if len(names) < sum("/" in record.filename for record in files) or sum(each.compress_size for each in files) > size:
        return False
    return all(
        0 <= record.header_offset <= size - 30 - record.compress_size
        and (record.compress_type == zipfile.ZIP_DEFLATED or record.file_size == record.compress_size)
        and record.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        and not (record.flag_bits & _ENCRYPTED_OR_PATCHED or record.external_attr & _FOLDER)
        for record in files
    )


def _mapped(path: Path) -> Tensor | None:
    """The file's bytes, or None if the system grants no mapping. It is private, so no write reaches the file."""
    with suppress(RuntimeError):  # torch's mapping holds no descriptor, and a folder may have thousands of files.
        return torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
    # Linux refuses one that is larger than the memory, unless it need not reserve room for writes to all of it.
    with suppress(OSError, AttributeError), path.open("rb") as file:  # Windows has no such flags.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE), dtype=torch.uint8)
    return None


def _chunks(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(record) as opened:
            while chunk := opened.read(_CHUNK):
                yield chunk
    except (zipfile.BadZipFile, zlib.error, UnicodeDecodeError):
        raise _mismatch(record) from None


def _mismatch(record: zipfile.ZipInfo) -> DamageError:
    return DamageError(f"it is damaged, as the checksum of its record {record.filename.partition('/')[2]!r} shows")


def _addresses_in(value: Any) -> Iterator[int]:
    if isinstance(value, torch.storage.TypedStorage):
        yield value._untyped_storage.data_ptr()
    elif isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_meta:
            yield value.untyped_storage().data_ptr()
    elif isinstance(value, dict | list | tuple | set | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _addresses_in(item)
