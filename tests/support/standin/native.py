"""Builds and loads the part that is written in C++."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.support import ROOT

TORCH_RELEASE = "2.13"
"""The stand-in replaces objects inside torch, so it fits one release."""

Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
library = None
_SOURCES = Path(__file__).with_name("cpp")


def obstacle():
    """Why the stand-in cannot run here. None if it can."""
    if not torch.__version__.startswith(f"{TORCH_RELEASE}.") or torch.backends.cuda.is_built():
        return f"the stand-in device needs the CPU build of torch {TORCH_RELEASE}"
    if sys.platform != "linux" or shutil.which("g++") is None:
        return "the stand-in device needs Linux and g++"
    return None


def build():
    """Returns the library's path. The first call for these sources takes about half a minute."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("[!.]*")))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:12]
    target, root = ROOT / "build" / "standin" / f"device-{key}.so", Path(torch.__file__).parent
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")  # Several processes may build it at once.
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", abi, "-isystem", root / "include", "-L", root / "lib"]
        subprocess.run(["g++", _SOURCES / "device.cpp", *flags, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.rename(target)
    return target


def load(name, cards, *, has_float64):
    global library
    if name == "standin":
        torch.utils.rename_privateuse1_backend(name)
    path = str(build())
    torch.ops.load_library(path)
    library = ctypes.CDLL(path)
    library.get_capacity.restype = library.pinned_bytes.restype = ctypes.c_int64
    library.set_capacity.argtypes = [ctypes.c_int64]
    library.pin.argtypes, library.unpin.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int], [ctypes.c_void_p]
    library.was_seeded_since_last_asked.restype = ctypes.c_bool
    with _without_warnings():  # torch warns that the kernels of the collectives are replaced.
        library.install(name.encode(), cards, has_float64)


@contextmanager
def _without_warnings():
    """C++ writes its own straight to the file descriptor."""
    stderr = os.dup(2)
    with Path(os.devnull).open("w") as nothing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(nothing.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
