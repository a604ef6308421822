"""Keeps the batches of the running step, within a limit."""

from collections import deque
from dataclasses import replace

from lightning_ballast.core.captures import Capture, bytes_in, copied, with_tensors

_BYTES_OF_A_RANDOM_STATE = 2**16


class CaptureBuffer:
    """The batches since the last optimizer step. The oldest go once all take more than `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held: deque[tuple[Capture, int]] = deque()
        self._bytes = 0
        self.are_all = True

    def __len__(self) -> int:
        return len(self._held)

    def add(self, capture: Capture) -> None:
        """Keeps a copy. A batch that exceeds the limit by itself is held as it is, with no copy of its tensors."""
        arguments = capture.arguments
        size = bytes_in(arguments) + _BYTES_OF_A_RANDOM_STATE
        self._bytes += size
        while self._held and self._bytes > self._most_bytes:
            self._bytes -= self._held.popleft()[1]
            self.are_all = False
        kept = copied(arguments) if size <= self._most_bytes else with_tensors(arguments, lambda tensor: tensor)
        self._held.append((replace(capture, arguments=kept), size))

    def newest(self, count: int) -> list[Capture]:
        return [capture for capture, _ in self._held][len(self) - count :]

    def clear(self) -> None:
        self._held.clear()
        self._bytes, self.are_all = 0, True
