"""`torch.save` in two halves. The first fixes a value as it is now, and the second writes it from any thread."""

import io
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

from lightning_ballast.shardwise.staging import Staging


@dataclass(frozen=True)
class LaterTensor:
    """Stands for a contiguous tensor whose values are read only when the archive is written."""

    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], Tensor]


class StagedArchive:
    """A value's pickle, and a copy of each storage in it. Whatever the value holds may change afterwards."""

    def __init__(self, value: Any, staging: Staging) -> None:
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.dump(value)
        self._pickled = pickled.getvalue()
        present = {key: each for key, each in pickler.records.items() if isinstance(each, Tensor)}
        self._records = pickler.records | dict(zip(present, staging.copies(list(present.values())), strict=True))

    def write(self, file: BinaryIO) -> None:
        """Writes what `torch.save` would have written of the value, had all its tensors been on the host."""
        writer: Any = torch.PyTorchFileWriter(file)
        try:
            writer.write_record("data.pkl", self._pickled, len(self._pickled))
            writer.write_record("byteorder", sys.byteorder, len(sys.byteorder))
            for key, record in self._records.items():
                values = record.read() if isinstance(record, LaterTensor) else record
                writer.write_record(f"data/{key}", values.untyped_storage(), values.nbytes)
        finally:
            writer.write_end_of_file()  # Left to the destructor, a failure in it would abort the process.


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, which leaves each storage to a record of its own."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.records: dict[str, Tensor | LaterTensor] = {}
        self._keys: dict[torch.UntypedStorage, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LaterTensor):
            return NotImplemented
        # Its pages are never touched. In a deterministic run, `torch.empty` of that shape would fill them.
        storage = torch.UntypedStorage(math.prod(value.shape) * value.dtype.itemsize, device="cpu")
        blank = torch.empty(0, dtype=value.dtype, device="cpu").set_(storage).view(value.shape)
        self.records[self._key_of(blank.untyped_storage())] = value
        return blank.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in _STORAGES:
            return None
        if isinstance(value, torch.UntypedStorage):
            storage, kind, length = value, torch.UntypedStorage, value.nbytes()
        else:
            storage, kind, length = value._untyped_storage, getattr(torch, value._pickle_storage_type()), value._size()
        if (key := self._key_of(storage)) not in self.records:
            self.records[key] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return "storage", kind, key, "cpu", length

    def _key_of(self, storage: torch.UntypedStorage) -> str:
        return self._keys.setdefault(storage, str(len(self._keys)))


_STORAGES = (torch.UntypedStorage, torch.TypedStorage)
