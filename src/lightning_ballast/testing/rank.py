"""What runs inside one of `Workers`' processes."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only

# These would make Lightning take the ranks for those of a cluster job.
_LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "LSB_", "JSM_", "OMPI_", "PMI_", "GROUP_RANK", "NODE_RANK")


@dataclass
class Reply:
    """What a call has returned on this rank, or its traceback."""

    value: Any = None
    traceback: str = ""


def serve(
    connection: Connection,
    environment: dict[str, str],
    rank: int,
    ranks: int,
    nodes: int,
    backend: str,
    collective_timeout: float,
    store: Path,
    stack_file: Path,
    stack_requests: Connection,
) -> None:
    """Joins the process group, and runs the calls that come through `connection`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would under a launcher.
    stacks = stack_file.open("w")
    # A thread, since a Trainer resets every signal handler when it ends.
    threading.Thread(target=_write_stack_on_request, args=(stack_requests, stacks), daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    node, local_rank = divmod(rank, ranks // nodes)
    environment = {key: value for key, value in environment.items() if not key.startswith(_LAUNCHER_PREFIXES)} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "NODE_RANK": str(node),
        "LOCAL_WORLD_SIZE": str(ranks // nodes),
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # nothing listens: the ranks meet through a file
    }
    if sys.platform != "win32":  # There, gloo does not find the loopback device by a name.
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    def join() -> None:
        torch.set_num_threads(max(1, torch.get_num_threads() // max(ranks, 2)))
        if backend == "nccl":
            torch.cuda.set_device(local_rank)
        timeout = timedelta(seconds=collective_timeout)
        dist.init_process_group(backend, store.as_uri(), timeout, world_size=ranks, rank=rank)

    def call_next() -> Any:
        function, args, kwargs = pickle.loads(call)
        return function(*args, **kwargs)

    try:
        _answer(connection, join, environment)
        modules = 0
        while True:
            if len(sys.modules) > modules:
                # DeepSpeed runs the collector many times a run, and each pass would walk all that is imported.
                modules = len(sys.modules)
                gc.collect()
                gc.freeze()
            faulthandler.disable()
            faulthandler.enable(stacks)
            call = connection.recv_bytes()
            _answer(connection, call_next, environment)
    except (EOFError, ConnectionError):
        return  # multiprocessing then skips the interpreter's orderly exit, in which gloo sometimes aborts


def _answer(connection: Connection, task: Callable[[], Any], environment: dict[str, str]) -> None:
    # Lightning changes both of these as it runs.
    os.environ.clear()
    os.environ.update(environment)
    rank_zero_only.rank = int(environment["RANK"])  # type: ignore[attr-defined]
    try:
        reply = pickle.dumps(Reply(task()))
    except BaseException:
        reply = pickle.dumps(Reply(traceback=traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send_bytes(reply)


def _exit_with_parent() -> None:
    """Ends this rank when its parent has gone, since a parent that is killed cannot do that."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _write_stack_on_request(requests: Connection, stacks: TextIO) -> None:
    with suppress(EOFError, OSError):
        while requests.recv_bytes():
            faulthandler.dump_traceback(stacks)
