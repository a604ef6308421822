"""Writing a file so that it appears whole, on a disk or in a store."""

import ctypes
import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from lightning_ballast.errors import StorageError
from lightning_ballast.locations import Location, Url

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path, partial: Path) -> Iterator[None]:
    """The block writes `partial`, on the same disk. `path` then appears whole, or stays as it was."""
    try:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it: safetensors makes its files private
        yield
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Location) -> Iterator[Path]:
    """The block writes the local file that it is given. `path` then appears whole, or stays as it was."""
    if isinstance(path, Url):
        with scratch_folder() as folder:
            yield folder / "partial"
            path.upload(folder / "partial")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, partial := path.with_suffix(".partial")):
        yield partial


def write_whole(path: Location, data: bytes) -> None:
    with writing(path) as file:
        file.write_bytes(data)


def read_if_there(path: Location) -> bytes:
    """The contents of a small file, or nothing if it is missing."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    return b""


def sync(path: Path, *, below: bool = True) -> None:
    """Returns once a file, or a folder's list of names and all `below` it, would survive a loss of power."""
    if is_folder := path.is_dir():
        for entry in path.iterdir() if below else ():
            if not entry.is_symlink():
                sync(entry)
        if sys.platform == "win32":  # It cannot open a folder.
            return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems have no such call for a folder.
        if not (is_folder or error.errno in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two files or folders at a stroke, and tells whether it could. Only Linux can, and not on NFS or Lustre."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, for files on their way to or from a store."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="ballast-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StorageError(f"Cannot make a temporary folder: {error}. Set TMPDIR to a disk that has room.") from None
    with folder:
        yield Path(folder.name)


def bytes_of(tensor: Tensor) -> memoryview:
    """A view of the memory of a contiguous tensor on the host."""
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
