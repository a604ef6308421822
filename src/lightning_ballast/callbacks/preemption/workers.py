"""Keeps a DataLoader's workers alive through a signal to the whole job. A dead one would end its rank at once."""

import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any


@contextmanager
def shielding_loader_workers(signals: Collection[int]) -> Iterator[None]:
    """It covers the workers that start inside the block, so the user's loaders need no change."""
    stock_start = BaseProcess.start

    def start(process: Any) -> None:
        if getattr(process._target, "__name__", "") != "_worker_loop":  # torch's and torchdata's both have this name.
            stock_start(process)
            return
        process._target = partial(_shielded, process._target, signals, os.getpid())
        # The worker inherits the mask, which covers its start. A fork server would pass it on to all its children.
        has_server = (process._start_method or multiprocessing.get_start_method()) == "forkserver"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if has_server else signals)
        try:
            stock_start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who has sent a signal.
        BaseProcess.start = start  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        BaseProcess.start = stock_start  # type: ignore[method-assign]


def _shielded(work: Callable[..., None], signals: Collection[int], rank_pid: int, *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only, args=(rank_pid, signals), daemon=True).start()
    # The programs that a dataset starts inherit the mask, so SIGTERM would not end them, and the dataset would wait.
    subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
    work(*args, **kwargs)


def _obey_only(rank_pid: int, signals: Collection[int]) -> None:
    """The rank itself ends a worker with SIGTERM, and then waits for it."""
    while (arrived := signal.sigwaitinfo(signals)).si_pid != rank_pid or arrived.si_signo != signal.SIGTERM:
        pass
    os._exit(0)
