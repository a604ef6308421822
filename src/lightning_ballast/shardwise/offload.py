"""Copies from the accelerator to the host beside the next step.

Any code may write to a weight at any time, and a write through `.data` leaves no mark. So a copy that runs beside
other kernels never reads the weight itself, but a clone that was made in the device's spare memory. What does not fit
there is copied in the order of the current stream, ahead of all later kernels. The host waits for neither.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from lightning_ballast.strategy.versions import of_torch

_Events = dict[torch.device, torch.cuda.Event]


class Offload:
    """One batch of copies at a time, with the work that follows on a thread.

    The sources may change as soon as `start` has returned. The targets are not ready until `wait` has.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._copied: _Events = {}
        self._work: Future[None] | None = None
        self._targets: list[Tensor] = []
        self._positions: dict[torch.device, list[int]] = {}

    def start(
        self,
        targets: list[Tensor],
        sources: list[Tensor],
        then: Callable[[], None] | None = None,
        *,
        never_cloned: Collection[int] = (),
    ) -> None:
        """Begins to copy the sources into the targets, and has a thread call `then` once they have arrived.

        Sources that are not on CUDA are copied at once. `never_cloned` holds positions in the lists. The sources for
        the same list of targets must lie where they did before.
        """
        self.wait()
        if targets is not self._targets:
            self._targets, self._positions = targets, _positions_by_device(sources)
        for device, chosen in self._positions.items():
            if device.type == "cuda":
                clones = _cloned({i: sources[i] for i in chosen if i not in never_cloned}, device)
                in_order = [i for i in chosen if i not in clones]
                _copy([targets[i] for i in in_order], [sources[i] for i in in_order], non_blocking=True)
                self._copy_beside([targets[i] for i in clones], list(clones.values()), device)
            else:
                _copy([targets[i] for i in chosen], [sources[i] for i in chosen], non_blocking=False)
        if then is not None:
            thread = ThreadPoolExecutor(1, "ballast-offload")
            self._work = thread.submit(_after, self._copied, then)
            thread.shutdown(wait=False)

    def wait(self) -> None:
        copied, work, self._copied, self._work = self._copied, self._work, {}, None
        if work is not None:
            work.result()
        else:
            for event in copied.values():
                event.synchronize()

    def close(self) -> None:
        """Gives back the pinned memory of targets that have been freed. torch would keep it until the process ends."""
        self.wait()
        self._targets, self._positions = [], {}
        if self._streams:
            self._streams = {}
            of_torch.empty_pinned_cache()

    def _copy_beside(self, targets: list[Tensor], clones: list[Tensor], device: torch.device) -> None:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        with torch.cuda.device(device):  # The end of `stream` would otherwise open a context on the current card.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                _copy(targets, clones, non_blocking=True)
            self._copied[device] = stream.record_event(torch.cuda.Event(blocking=True))
        # They are freed now. If the next step runs short of memory, torch waits for the copies and takes theirs.
        for clone in clones:
            clone.record_stream(stream)


def _positions_by_device(tensors: list[Tensor]) -> dict[torch.device, list[int]]:
    positions: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(tensor.device, []).append(position)
    return positions


def _cloned(sources: dict[int, Tensor], device: torch.device) -> dict[int, Tensor]:
    """Clones as many as fit in half of the spare memory."""
    room, clones = _spare_bytes(device) // 2, {}
    with suppress(torch.OutOfMemoryError):  # The free memory may be in pieces, or another process may take it.
        for position, source in sources.items():
            if source.nbytes <= room:
                clones[position] = source.detach().clone()
                room -= source.nbytes
    return clones


def _spare_bytes(device: torch.device) -> int:
    """What torch has not taken from the card even at its peak.

    Its cache does not count: that lies in pieces, and a step that misses them makes torch empty all of it.
    """
    try:
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)
    except Exception:  # A plugged-in allocator need not keep these figures, and the copy is right without a clone.
        return 0


def _copy(targets: list[Tensor], sources: list[Tensor], *, non_blocking: bool) -> None:
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def _after(copied: _Events, then: Callable[[], None]) -> None:
    for device, event in copied.items():
        torch.cuda.set_device(device)  # A new thread starts on card 0, and would open a context there.
        event.synchronize()
    with torch.no_grad():
        then()
