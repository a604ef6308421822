"""Loads tensors and plain containers, and puts an inert stand-in for any other object.

`weights_only=True` would refuse the whole file for one such object, and DeepSpeed's files and many projects'
hyperparameters have some.
"""

import codecs
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from lightning_ballast.errors import CheckpointError


class Opaque:
    """Stands for an object whose class was not imported."""

    origin = ""

    def __new__(cls, *_: Any, **__: Any) -> "Opaque":
        return object.__new__(cls)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = __call__ = append = extend = _ignore

    def __repr__(self) -> str:
        return f"<{self.origin}>"


_CLASSES: dict[str, type] = {
    "collections.OrderedDict": OrderedDict,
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
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
}


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if origin in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[origin](*arguments)  # a pickle can set attributes on what it gets
        return _CLASSES.get(origin) or type("Opaque", (Opaque,), {"origin": origin})


def load_file(source: Path | io.BytesIO) -> Any:
    """What `torch.save` wrote. The tensors of a file are mapped, and read when they are used."""
    with readable(source):
        with zipfile.ZipFile(source) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        if isinstance(source, io.BytesIO):
            source.seek(0)
        inert: Any = SimpleNamespace(__name__="pickle", Unpickler=InertUnpickler)
        return torch.load(source, "cpu", inert, weights_only=False, mmap=isinstance(source, Path))


@contextmanager
def readable(path: object) -> Iterator[None]:
    """A damaged file can fail in any way. Each becomes one line."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, zipfile.BadZipFile):
            cause = "it is cut short, or torch did not save it"
        else:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise CheckpointError(f"Cannot read {path}: {cause}. Use another checkpoint.") from error
