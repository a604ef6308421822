"""Loads tensors and plain containers, and puts an inert stand-in for any other object.

`weights_only=True` would refuse the whole file for one such object, and DeepSpeed's files and many projects'
hyperparameters have some.
"""

import codecs
import io
import pickle
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from lightning_ballast.errors import CheckpointError, UnfinishedCheckpointError
from lightning_ballast.strategy.versions import require

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = pickle.PROTO


class Opaque:
    """Stands for an object whose class was not imported."""

    origin = ""
    state: Any = None
    """What its class would have been rebuilt from."""

    def __new__(cls, *_: Any, **__: Any) -> "Opaque":
        return object.__new__(cls)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __init__ = __setitem__ = __call__ = append = extend = _ignore

    def __repr__(self) -> str:
        return f"<{self.origin}>"


_CLASSES: dict[str, type] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.deque": deque,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "__builtin__.set": set,
    "builtins.set": set,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    "torch._utils._rebuild_qtensor": torch._utils._rebuild_qtensor,
    "torch._utils._rebuild_meta_tensor_no_storage": torch._utils._rebuild_meta_tensor_no_storage,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
}


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if module == "torch" and isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
            return constant
        if origin == "torch.storage.UntypedStorage":  # torch only asks it for the dtype of the bytes.
            return SimpleNamespace(dtype=torch.uint8)
        if origin in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[origin](*arguments)  # a pickle can set attributes on what it gets
        return _CLASSES.get(origin) or _allowed_by_the_user(origin) or type("Opaque", (Opaque,), {"origin": origin})


def _allowed_by_the_user(origin: str) -> Any:
    """What the user has named in `torch.serialization.add_safe_globals`. torch's own entries there stay inert."""
    allowed = (each for each in torch.serialization.get_safe_globals() if not isinstance(each, tuple))
    found = (each for each in allowed if f"{each.__module__}.{each.__qualname__}" == origin)
    return None if origin.startswith("torch.") else next(found, None)


_INERT_PICKLE = SimpleNamespace(Unpickler=InertUnpickler, load=lambda file: InertUnpickler(file).load())


def load_file(source: Path | io.BytesIO) -> Any:
    """What `torch.save` wrote. The tensors of a file are mapped, and read when they are used.

    It calls the readers behind `torch.load`, which takes no unpickler under `TORCH_FORCE_WEIGHTS_ONLY_LOAD=1`.
    """
    require(torch.serialization, "_load", "_legacy_load")
    with readable(source), source.open("rb") if isinstance(source, Path) else source as file:
        start = file.read(len(_ZIP_START))
        file.seek(0)
        if start.startswith(_PICKLE_START):
            return _load_legacy(file)
        if start == _ZIP_START and zipfile.is_zipfile(file):
            return _load_archive(file, source)
        # After a crash, a file system may show zeros where the data never arrived.
        if _ZIP_START.startswith(start) or not any(start):
            raise EOFError("it is cut short")
        raise ValueError("torch did not save it")


def _load_archive(file: BinaryIO, source: Path | io.BytesIO) -> Any:
    file.seek(0)
    archive = torch._C.PyTorchFileReader(file)
    if "constants.pkl" in archive.get_all_records():
        raise ValueError("it is a TorchScript program")
    mapped = None
    if isinstance(source, Path):
        mapped = torch.UntypedStorage.from_file(str(source), False, source.stat().st_size)
    return torch.serialization._load(archive, "cpu", _INERT_PICKLE, overall_storage=mapped, encoding="utf-8")


def _load_legacy(file: BinaryIO) -> Any:
    try:
        return torch.serialization._legacy_load(file, "cpu", _INERT_PICKLE)
    except RuntimeError as error:
        if "unexpected EOF" in str(error):
            raise EOFError("it is cut short") from error
        raise


@contextmanager
def readable(path: object) -> Iterator[None]:
    """A damaged file can fail in any way, and each becomes one line. An `EOFError` says that it is cut short."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        is_unfinished = isinstance(error, EOFError | FileNotFoundError) or cause == "pickle data was truncated"
        kind = UnfinishedCheckpointError if is_unfinished else CheckpointError
        raise kind(f"Cannot read {path}: {cause}. Use another checkpoint.") from error
