"""The ranks of a run, and the few collectives that Ballast uses."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ballast import devices
from lightning_ballast.errors import BallastError, UnsupportedError


@dataclass(frozen=True)
class Group:
    """All ranks of one run. In one process every collective is a no-op."""

    rank: int
    size: int
    device: torch.device
    """Where the model computes, and so where a tensor must be to take part in a collective."""

    @classmethod
    def alone(cls, device: torch.device | str = "cpu") -> "Group":
        return cls(0, 1, torch.device(device))

    @classmethod
    def of_this_job(cls, device: torch.device) -> "Group":
        """The ranks of torch's default process group."""
        return cls(dist.get_rank(), dist.get_world_size(), device)

    @cached_property
    def statistics_dtype(self) -> torch.dtype:
        return devices.widest_float(self.device)

    @cached_property
    def zero_and_one(self) -> tuple[Tensor, ...]:
        """Constants on the device, to index with a flag. They are not to be written to."""
        with torch.inference_mode(False):
            return torch.arange(2, device=self.device, dtype=self.statistics_dtype).unbind()

    def __reduce__(self) -> tuple[Any, ...]:
        """The constants stay behind, since the machine that loads it may lack their device."""
        return Group, (self.rank, self.size, self.device)

    def wait_for_device(self) -> None:
        """The host waits until this rank's accelerator has done all its queued work, on every stream."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.has_peers():
            dist.all_reduce(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.has_peers():
            dist.broadcast(tensor, source)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked in rank order, on `device`."""
        stacked = torch.zeros((self.size, *tensor.shape), dtype=tensor.dtype, device=self.device)
        stacked[self.rank].copy_(tensor, non_blocking=True)
        return self.sum_(stacked)

    def gather_later(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """`gather` of a host tensor. Only a call of the result, which gives lists, waits for the device."""
        if self.device.type != "cuda":
            return self.gather(tensor).tolist
        return devices.read_later(self.gather(tensor.pin_memory()))

    def gather_objects(self, small: Any) -> list[Any]:
        gathered = [small] * self.size
        if self.has_peers():
            with devices.as_current(self.device):  # NCCL sends the bytes from the current card.
                dist.all_gather_object(gathered, small)
        return gathered

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether some rank has set it."""
        if not flags or not self.has_peers():
            return flags
        return self.sum_(torch.tensor(flags, dtype=torch.int32, device=self.device)).bool().tolist()

    def wait_for_all(self) -> None:
        """A barrier. The host waits too, since it reads the result."""
        self.any([False])

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises on every rank what the block raised on any. The block itself must not communicate."""
        try:
            yield
        except Exception as error:
            self._first_failure(_sendable(error, self.rank))
            raise
        if (failure := self._first_failure(None)) is not None:
            raise failure

    def _first_failure(self, own: Exception | None) -> Exception | None:
        if not self.any([own is not None])[0]:
            return None
        return next(error for error in self.gather_objects(own) if error is not None)

    @property
    def is_alive(self) -> bool:
        """False once the process group of several ranks has been destroyed."""
        return self.size == 1 or (dist.is_initialized() and dist.get_world_size() == self.size)

    def has_peers(self) -> bool:
        """Whether a collective has anything to do. It refuses ranks whose process group is gone."""
        if not self.is_alive:
            raise UnsupportedError(
                f"This state is spread over {self.size} ranks, and their process group is gone. "
                "Use it before the group is destroyed, or load it from a checkpoint."
            )
        return self.size > 1


def _sendable(error: Exception, rank: int) -> Exception:
    """The error itself, or its words if it would not survive the way to another rank."""
    with suppress(Exception):  # Many exceptions hold a connection, or have a constructor that pickle cannot call.
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    return BallastError(f"Rank {rank} has failed with {type(error).__name__}: {error}")
