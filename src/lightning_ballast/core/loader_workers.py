"""The hooks that a DataLoader's workers lack: one at their start, and one before each pass of a persistent worker.

The first keeps them alive through a signal to the whole job. A dead one would end its rank at once.
"""

import multiprocessing
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, update_wrapper
from importlib import import_module
from itertools import count
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, _DatasetKind

from lightning_ballast.patching import intercepted, patch_for_good
from lightning_ballast.signals import blocked

_COVERED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The iterators whose persistent workers were started inside `shielding_loader_workers`."""


@contextmanager
def shielding_loader_workers(signals: frozenset[int]) -> Iterator[None]:
    """Shields the workers of every loader that is used inside the block, so the user's loaders need no change."""
    with ExitStack() as patches:
        if signals and hasattr(signal, "sigwaitinfo"):  # macOS and Windows cannot tell who has sent a signal.
            patches.enter_context(intercepted(BaseProcess, "start", partial(_start, signals)))
            patches.enter_context(intercepted(DataLoader, "__iter__", _iterate))
        yield


def before_each_later_pass(action: Callable[[], None]) -> None:
    """Call it from a `worker_init_fn`. torch runs that once, and then makes a fetcher for each pass of the worker."""
    passes = count()

    def create_fetcher(stock: Callable[..., Any], *args: Any) -> Any:
        if next(passes):
            action()
        return stock(*args)

    patch_for_good(_DatasetKind, "create_fetcher", create_fetcher)


def around_each_pass(around: Callable[[Callable[[Any], Any], Any], Any]) -> AbstractContextManager[None]:
    """Inside the block, `iter` of a DataLoader runs `around(the_method, the_loader)`."""
    return intercepted(DataLoader, "__iter__", around)


def end_workers(iterator: object) -> None:
    """Ends a loader's workers now. Left to the garbage collector, each would stall the process for five seconds."""
    if callable(shut_down := getattr(iterator, "_shutdown_workers", None)):
        shut_down()


def order_no_more(loader: Any) -> bool:
    """Lets a pass of persistent workers end with the batches that they were asked for ahead. It tells if it could."""
    if is_torchs := type(loader._iterator).__name__ == "_MultiProcessingDataLoaderIter":
        loader._iterator._sampler_iter = iter(())
    return is_torchs


def ending_workers_with_the_rank() -> AbstractContextManager[None]:
    """The workers that any loader starts inside the block end when the rank is killed.

    torch's watch only their parent, and a fork server in turn waits for its children, so both would stay for ever.
    """

    def start(stock: Callable[[Any], None], process: Any) -> None:
        if _is_a_worker(process) and _comes_from_a_server(process):
            process._target = update_wrapper(partial(_tied_to_the_rank, process._target), process._target)
        stock(process)

    return intercepted(BaseProcess, "start", start)


def _is_a_worker(process: Any) -> bool:
    return getattr(process._target, "__name__", "") == "_worker_loop"  # torch's and torchdata's both have this name.


def _comes_from_a_server(process: Any) -> bool:
    return (process._start_method or multiprocessing.get_start_method()) == "forkserver"


def _start(signals: frozenset[int], stock: Callable[[Any], None], process: Any) -> None:
    if not _is_a_worker(process):
        stock(process)
        return
    process._target = partial(_shielded, process._target, signals, os.getpid())
    with ExitStack() as starting:
        if _comes_from_a_server(process):
            starting.enter_context(_from_a_server_of_their_own(signals))
        starting.enter_context(blocked(signals))  # The worker inherits the mask, which covers its start.
        stock(process)


@contextmanager
def _from_a_server_of_their_own(signals: frozenset[int]) -> Iterator[None]:
    """Starts workers from a fork server that blocks the signals too, since a worker leaves when its server dies.

    The shared server may be running already, and would pass its mask on to processes that are no workers.
    """
    shared, own = import_module("multiprocessing.forkserver"), _fork_server(signals, os.getpid())
    own.set_forkserver_preload(shared._forkserver._preload_modules)
    import_module("multiprocessing.resource_tracker").ensure_running()  # Its start would unblock SIGTERM.
    with intercepted(shared, "connect_to_new_process", lambda _, fds: own.connect_to_new_process(fds)):
        yield


@cache
def _fork_server(signals: frozenset[int], rank_pid: int) -> Any:
    """That server. Like the shared one, it starts on first use, and ends after the rank and its workers."""
    return import_module("multiprocessing.forkserver").ForkServer()


def _iterate(stock: Callable[[Any], Any], loader: Any) -> Any:
    """Replaces persistent workers from a look at the loader before `fit` with shielded ones."""
    earlier = getattr(loader, "_iterator", None)
    with ExitStack() as afterwards:
        if hasattr(earlier, "_shutdown_workers") and earlier not in _COVERED:
            loader._iterator._shutdown_workers()
            # New workers draw a seed. Taken from any generator of the user's, it would change the order of the samples.
            afterwards.callback(setattr, loader, "generator", loader.generator)
            loader.generator = torch.Generator(torch.get_default_device()).manual_seed(loader._iterator._base_seed)
            loader._iterator = None
        iterator = stock(loader)
    if loader.persistent_workers:
        _COVERED.add(iterator)
    return iterator


def _shielded(work: Callable[..., None], signals: frozenset[int], rank_pid: int, *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only, args=(rank_pid, signals), daemon=True).start()
    # The programs that a dataset starts inherit the mask, so SIGTERM would not end them, and the dataset would wait.
    subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
    _tied_to_the_rank(work, *args, **kwargs)


def _tied_to_the_rank(work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if (rank := multiprocessing.parent_process()) is not None and rank.pid != os.getppid():
        threading.Thread(target=_exit_after, args=(rank,), daemon=True).start()
    work(*args, **kwargs)


def _obey_only(rank_pid: int, signals: frozenset[int]) -> None:
    """Ends the worker on a SIGTERM from its own rank, which then waits for it, and on no other signal."""
    while (arrived := signal.sigwaitinfo(signals)).si_pid != rank_pid or arrived.si_signo != signal.SIGTERM:
        pass
    os._exit(0)


def _exit_after(rank: BaseProcess) -> None:
    rank.join()
    os._exit(0)
