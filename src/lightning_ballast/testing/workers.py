"""Real ranks that stay alive from one case to the next."""

import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from lightning_ballast import arguments
from lightning_ballast.errors import BallastError, ConfigurationError
from lightning_ballast.testing.rank import Reply, serve

_Result = TypeVar("_Result")
_START_SECONDS = 120
_GRACE_SECONDS = 2
"""How long the other ranks may take to finish once one has failed."""


class RankFailure(BallastError, RuntimeError):
    """A rank raised, hung or died. The message has each rank's traceback or stack."""


@dataclass
class _Rank:
    process: BaseProcess
    connection: Connection
    stack_file: Path
    stack_requests: Connection


class Workers:
    """Runs a function on several processes that share a process group on loopback.

    The processes start on first use and serve every later call. After a failure they are replaced.

    Args:
        ranks: The number of processes.
        timeout: The seconds that a call may take, or None for no limit.
        backend: The backend of the process group. With "nccl", rank i of a node uses GPU i. With
            "cpu:gloo,cuda:gloo", tensors on a GPU go over gloo too, and Lightning evaluates in inference mode, as it
            does under NCCL.
        collective_timeout: The seconds after which a collective of that group fails.
        nodes: The number of machines that the ranks pose as. With a node for each rank, they all share GPU 0.
    """

    def __init__(
        self,
        ranks: int = 2,
        *,
        timeout: float | None = 60,
        backend: str = "gloo",
        collective_timeout: float = 25,
        nodes: int = 1,
    ) -> None:
        self.ranks = arguments.whole_number("ranks", ranks, at_least=1)
        self.timeout = None if timeout is None else arguments.number("timeout", timeout, above=0)
        self.backend = arguments.choice("backend", backend, ("gloo", "nccl", "cpu:gloo,cuda:gloo"))
        self.collective_timeout = arguments.number("collective_timeout", collective_timeout, above=0)
        self.nodes = arguments.whole_number("nodes", nodes, at_least=1)
        if self.ranks % self.nodes:
            raise ConfigurationError(f"{self.nodes} nodes cannot share {self.ranks} ranks evenly. Change one of them.")
        self._members: list[_Rank] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> list[_Result]:
        """Calls `function(*args, **kwargs)` on each rank.

        Args:
            function: It must be at the top level of a module, so that the ranks can import it.
            *args: Its arguments, which are pickled.
            **kwargs: Its keyword arguments.

        Returns:
            What it returned on each, in rank order.

        Raises:
            RankFailure: A rank raised, hung or died. The next call gets new processes.
            ConfigurationError: The function or its arguments cannot be pickled.
        """
        try:
            call = pickle.dumps((function, args, kwargs))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigurationError(
                f"{function!r} or its arguments cannot be sent to the ranks: {error}. "
                "Define the function, and the classes that it is given, at the top level of a module."
            ) from error
        try:
            if not self._members:
                self._start()
            for member in self._members:
                member.connection.send_bytes(call)
            return self._results(self.timeout)
        except BaseException:
            self._stop(grace=0)
            raise

    def close(self) -> None:
        """Ends the processes, as the end of a `with` block does."""
        self._stop(grace=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        # The fork server imports torch once, so that replacing the ranks takes a moment and not several seconds.
        context: Any = multiprocessing.get_context("spawn")
        if "forkserver" in multiprocessing.get_all_start_methods():  # Windows has none.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__package__, "torch._dynamo"])
        self._folder = tempfile.TemporaryDirectory(prefix="ballast-ranks-")
        folder = Path(self._folder.name)
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            their_requests, our_requests = context.Pipe(duplex=False)
            stack_file = folder / f"stack-{rank}"
            settings = rank, self.ranks, self.nodes, self.backend, self.collective_timeout, folder / "store", stack_file
            process = context.Process(target=serve, args=(theirs, dict(os.environ), *settings, their_requests))
            process.start()
            theirs.close()
            their_requests.close()
            self._members.append(_Rank(process, ours, stack_file, our_requests))
        # Ranks are no daemons, which could not start DataLoader workers, and Python waits for such at exit.
        Finalize(self, _end, (self._members, 5), exitpriority=10)
        self._results(_START_SECONDS)

    def _results(self, timeout: float | None) -> list[Any]:
        replies: dict[int, Reply | None] = {}
        deadline = None if timeout is None else time.monotonic() + timeout
        while waiting := {m.connection: rank for rank, m in enumerate(self._members) if rank not in replies}:
            ready = wait(list(waiting), None if deadline is None else max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for connection in (connection for connection in waiting if connection in ready):
                reply = replies[waiting[connection]] = _receive(connection)
                if reply is None or reply.traceback:
                    deadline = time.monotonic() + _GRACE_SECONDS
        results = [reply.value for _, reply in sorted(replies.items()) if reply and not reply.traceback]
        if len(results) == self.ranks:
            return results
        cause = "A rank failed." if len(results) < len(replies) else f"The ranks did not finish in {timeout:g} s."
        reports = (f"--- rank {rank} {self._describe(rank, replies)}" for rank in range(self.ranks))
        raise RankFailure("\n".join([cause, *reports]))

    def _describe(self, rank: int, replies: dict[int, Reply | None]) -> str:
        member = self._members[rank]
        if rank not in replies:
            return f"is stuck at:\n{_stack_of(member)}"
        if (reply := replies[rank]) is None:
            member.process.join(5)
            stack = member.stack_file.read_text() if member.stack_file.exists() else ""
            return f"died with exit code {member.process.exitcode}.\n{stack}"
        return f"raised:\n{reply.traceback}" if reply.traceback else "finished."

    def _stop(self, grace: float) -> None:
        _end(self._members, grace)
        self._members = []
        if self._folder is not None:
            self._folder.cleanup()


def _receive(connection: Connection) -> Reply | None:
    try:
        return pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        return None


def _stack_of(member: _Rank) -> str:
    if not member.stack_file.exists() or not member.process.is_alive():
        return "(no stack: it had not started yet, or has just ended)"
    with suppress(OSError):
        member.stack_requests.send_bytes(b"stack")
    stack = ""
    for _ in range(50):
        time.sleep(0.1)
        stack, earlier = member.stack_file.read_text(), stack
        if stack and stack == earlier:
            break
    return stack


def _end(members: list[_Rank], grace: float) -> None:
    """A rank leaves when its connection closes."""
    for member in members:
        member.connection.close()
        member.stack_requests.close()
    while members:
        process = members.pop().process
        process.join(grace)
        if process.is_alive():
            process.kill()
            process.join()
