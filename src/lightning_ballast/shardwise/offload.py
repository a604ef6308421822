"""Copies from the accelerator to the host beside the next step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress
from operator import attrgetter, methodcaller, not_

import torch
from torch import Tensor


class Offload:
    """One batch of copies at a time, on a side stream, with the work that follows on a thread.

    The sources must not change until `fence` has been called, and the targets are not ready until `wait` has.
    """

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._copied: torch.cuda.Event | None = None
        self._work: Future[None] | None = None
        self._targets: list[Tensor] | None = None
        self._are_on_cuda: list[bool] = []

    def start(self, targets: list[Tensor], sources: list[Tensor], then: Callable[[], None] | None = None) -> None:
        """Sources on the host are copied at once. Those for the same list of targets must lie where they did before."""
        self.wait()
        if targets is not self._targets:
            self._targets, self._are_on_cuda = targets, list(map(attrgetter("is_cuda"), sources))
        are_on_cuda = self._are_on_cuda
        if on_host := list(compress(sources, map(not_, are_on_cuda))):
            torch._foreach_copy_(list(compress(targets, map(not_, are_on_cuda))), on_host)
        if on_cuda := list(compress(sources, are_on_cuda)):
            self._stream = stream = self._stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch._foreach_copy_(list(compress(targets, are_on_cuda)), on_cuda, non_blocking=True)
            list(map(methodcaller("record_stream", stream), on_cuda))  # Some may be temporaries.
            self._copied = stream.record_event(torch.cuda.Event(blocking=True))
        if then is not None:
            thread = ThreadPoolExecutor(1, "ballast-offload")
            self._work = thread.submit(_after, self._copied, self._stream.device if self._stream else None, then)
            thread.shutdown(wait=False)

    def fence(self) -> None:
        """Later kernels wait for the copies. The host does not."""
        if self._copied is not None:
            torch.cuda.current_stream().wait_event(self._copied)

    def wait(self) -> None:
        copied, work, self._copied, self._work = self._copied, self._work, None, None
        if work is not None:
            work.result()
        elif copied is not None:
            copied.synchronize()


def _after(copied: torch.cuda.Event | None, device: torch.device | None, then: Callable[[], None]) -> None:
    if copied is not None:
        torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would make a context there
        copied.synchronize()
    with torch.no_grad():
        then()
