"""Where one rank keeps the values of one snapshot."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast.errors import StorageError


class Store(ABC):
    @abstractmethod
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces all that it held."""

    @abstractmethod
    def read(self, key: str) -> Tensor:
        """On the host. It is not to be changed."""

    @abstractmethod
    def close(self) -> None:
        """Frees the space."""


class MemoryStore(Store):
    """Reuses its memory from one snapshot to the next, and pins it for values on CUDA."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}
        self._written: torch.cuda.Event | None = None

    @override
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        old, self._copies = self._copies, {}
        for key, tensor in tensors.items():
            copy = old.pop(key, None)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self._copies[key] = copy.copy_(tensor, non_blocking=tensor.is_cuda)
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._written = torch.cuda.current_stream().record_event()

    @override
    def read(self, key: str) -> Tensor:
        if self._written is not None:
            self._written.synchronize()
        return self._copies[key]

    @override
    def close(self) -> None:
        self._copies = {}


class FileStore(Store):
    """One file with no name, so that jobs cannot clash, and a killed one leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._index: dict[str, tuple[int, torch.Size, torch.dtype]] = {}

    @override
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        self.close()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = file = tempfile.TemporaryFile(dir=self._folder, prefix="ballast-snapshot-")  # noqa: SIM115
            for key, tensor in tensors.items():
                self._index[key] = file.tell(), tensor.shape, tensor.dtype
                file.write(_bytes_of(tensor.cpu().contiguous()))
            file.flush()
        except OSError as error:
            self.close()
            raise StorageError(
                f"Cannot write a snapshot to {self._folder}: {error.strerror}. The model and the earlier snapshot "
                "are unharmed. Make room there, or give SpikeRollback another `folder`."
            ) from None

    @override
    def read(self, key: str) -> Tensor:
        assert self._file is not None
        offset, shape, dtype = self._index[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        if self._file.readinto(_bytes_of(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise StorageError(f"A snapshot in {self._folder} is cut short. Resume from a checkpoint.")
        return tensor

    @override
    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # closing flushes, and the disk may be full
                self._file.close()
        self._file, self._index = None, {}


def _bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
