"""Takes from this process what Windows lacks, as far as Linux can. Import it before Ballast."""

import faulthandler
import multiprocessing.context
import multiprocessing.resource_tracker
import os
import signal
import sys

import lightning.pytorch.trainer.connectors.signal_connector as connector
import psutil  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint  # noqa: F401 - These go by the name of the system, so they must be imported by now.

assert "lightning_ballast" not in sys.modules
connector._IS_WINDOWS = True
_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
for module, names in [
    (signal, [name for name in vars(signal) if name.startswith("SIG") and name not in _SIGNALS]),
    (signal, ["pthread_sigmask", "pthread_kill", "sigwait", "sigwaitinfo", "sigtimedwait", "alarm", "setitimer"]),
    (faulthandler, ["register", "unregister"]),
    (os, ["fork", "killpg", "setsid", "pread", "pwrite", "sched_getaffinity", "sysconf", "statvfs"]),
]:
    for name in names:
        delattr(module, name)

signal.valid_signals = lambda: {getattr(signal, name) for name in _SIGNALS if "_" not in name}
del multiprocessing.context._concrete_contexts["fork"], multiprocessing.context._concrete_contexts["forkserver"]
multiprocessing.get_all_start_methods = lambda: ["spawn"]
multiprocessing.set_start_method("spawn", force=True)
# multiprocessing's resource tracker does not exist on Windows, and here must not ask for a mask.
multiprocessing.resource_tracker._HAVE_SIGMASK = False
