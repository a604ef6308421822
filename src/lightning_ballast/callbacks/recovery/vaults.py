"""Where one rank keeps the values of one snapshot."""

import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast.errors import StorageError
from lightning_ballast.files import bytes_of
from lightning_ballast.shardwise.offload import Offload


class Vault(ABC):
    @abstractmethod
    def write(self, keys: list[str], tensors: list[Tensor]) -> None:
        """Replaces all that it held. The same list of keys must come with tensors of the same kinds."""

    @abstractmethod
    def read(self, key: str) -> Tensor:
        """On the host. It is not to be changed."""

    @abstractmethod
    def close(self) -> None:
        """Frees the space."""


class MemoryVault(Vault):
    """Reuses its memory from one snapshot to the next, and pins it for values on CUDA."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}
        self._keys: list[str] = []
        self._targets: list[Tensor] = []
        self._buffers: set[int] = set()
        self._offload = Offload()

    @override
    def write(self, keys: list[str], tensors: list[Tensor]) -> None:
        self._offload.wait()
        if keys is not self._keys:
            old, self._copies, self._keys = self._copies, {}, keys
            for key, tensor in zip(keys, tensors, strict=True):
                copy = old.pop(key, None)
                if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                    copy = torch.empty_like(tensor.data, device="cpu", pin_memory=tensor.is_cuda)
                self._copies[key] = copy
            self._targets = list(self._copies.values())
            self._buffers = {position for position, key in enumerate(keys) if key.startswith("buffer/")}
        self._offload.start(self._targets, tensors, never_cloned=self._buffers)

    @override
    def read(self, key: str) -> Tensor:
        self._offload.wait()
        return self._copies[key]

    @override
    def close(self) -> None:
        self._offload.wait()
        self._copies, self._keys, self._targets = {}, [], []
        self._offload.close()


class FileVault(Vault):
    """One file with no name, so that jobs cannot clash, and a killed one leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BufferedRandom | None = None
        self._index: dict[str, tuple[int, torch.Size, torch.dtype]] = {}

    @override
    def write(self, keys: list[str], tensors: list[Tensor]) -> None:
        self.close()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = file = tempfile.TemporaryFile(dir=self._folder, prefix="ballast-snapshot-")  # noqa: SIM115
            for key, tensor in zip(keys, tensors, strict=True):
                self._index[key] = file.tell(), tensor.shape, tensor.dtype
                file.write(bytes_of(tensor.data.cpu().contiguous()))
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
        if self._file.readinto(bytes_of(tensor)) != tensor.nbytes:
            raise StorageError(f"A snapshot in {self._folder} is cut short. Resume from a checkpoint.")
        return tensor

    @override
    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # closing flushes, and the disk may be full
                self._file.close()
        self._file, self._index = None, {}
